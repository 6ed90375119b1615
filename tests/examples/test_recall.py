import pytest
import torch

from fast_transformers.utils import to_recurrent


def test_answers_are_the_values_stored_under_the_keys(example):
    tokens, answers = example.draw(16, 3, torch.Generator().manual_seed(0))
    for row, answer in zip(tokens.tolist(), answers.tolist(), strict=True):
        stored, asked = dict(zip(row[:32:2], row[1:32:2], strict=True)), row[32:]
        assert len(stored) == 16
        assert max(stored.values()) < example.VALUES <= min(stored)
        assert asked != list(stored)
        assert [stored[key] for key in asked] == answer


def test_every_type_learns_a_small_task(example, monkeypatch, printed_table):
    monkeypatch.setattr(example, "KEYS", 4)
    monkeypatch.setattr(example, "VALUES", 8)
    draw = example.draw  # The table keeps its columns, but every sequence has two pairs.
    monkeypatch.setattr(example, "draw", lambda pairs, samples, data: draw(2, 32, data))
    example.main(["--steps", "100"])
    for row in printed_table().values():
        assert float(row["8"].rstrip("%")) > 80  # Ignoring the keys gives about 56.


def test_the_states_are_of_one_size(example):
    for name in set(example.TYPES) - {"full"}:
        _, state = to_recurrent(example.Recaller(name).encoder)(torch.zeros(1, example.WIDTH))
        assert state[0][0].shape == (1, 2, 32, 32)


def test_seeds_are_summarised(example, monkeypatch, capsys):
    monkeypatch.setattr(example, "accuracies", lambda name, steps, seed: [seed / 10] * 5)
    example.main(["--seed", "4", "--seeds", "3", "--types", "gla"])
    assert "| gla   | 50.0% ±10.0 |" in capsys.readouterr().out


def test_steps_must_be_positive(example, capsys):
    with pytest.raises(SystemExit):
        example.main(["--steps", "0"])
    assert "0 must be at least 1" in capsys.readouterr().err


def test_the_seed_decides_the_losses(example):
    def losses(seed):
        torch.manual_seed(0)
        model = example.Recaller("delta")
        return example.train("", model, example.batch_loss, steps=2, rate=0.01, seed=seed)[0]

    assert losses(1) == losses(1) != losses(2)
