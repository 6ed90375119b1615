import pytest
import torch


def test_answers_are_the_values_stored_under_the_keys(example):
    keys, values, answers = example.draw(16, 3, torch.Generator().manual_seed(0))
    assert (values[:, 16:] == example.BLANK).all()
    for key, value, answer in zip(keys.tolist(), values.tolist(), answers.tolist(), strict=True):
        stored = dict(zip(key[:16], value[:16], strict=True))
        assert len(stored) == 16
        assert key[16:] != key[:16]
        assert [stored[asked] for asked in key[16:]] == answer


def test_every_type_learns_a_small_task(example, monkeypatch, printed_table):
    monkeypatch.setattr(example, "KEYS", 4)
    draw = example.draw  # The table keeps its columns, but every sequence has two pairs.
    monkeypatch.setattr(example, "draw", lambda pairs, samples, data: draw(2, 32, data))
    example.main(["--steps", "100"])
    for row in printed_table().values():
        assert float(row["8"].rstrip("%")) > 80  # Ignoring the keys gives about 50.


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
