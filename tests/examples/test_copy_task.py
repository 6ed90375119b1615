import pytest
import torch
from matplotlib.image import imread
from torch.nn.functional import one_hot


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
def test_every_type_learns_short_words(example, monkeypatch, tmp_path, printed_table):
    monkeypatch.setattr(example, "WORD", 2)
    example.main(["--steps", "40", "--plot", str(tmp_path / "plot.png")])
    for row in printed_table().values():
        assert float(row["Symbols copied"].rstrip("%")) > 80
    assert imread(tmp_path / "plot.png").std() > 0


def test_accuracy_rewards_copying_and_not_peeking(example):
    def copier(tokens):
        return one_hot(tokens.roll(example.WORD, 1), example.SYMBOLS + 1).float()

    def peeker(tokens):
        return one_hot(tokens.roll(-1, 1), example.SYMBOLS + 1).float()

    assert example.batch_loss(lambda x: 99 * copier(x), torch.Generator().manual_seed(0)) < 1e-6
    assert example.accuracy(copier, seed=0) == 1
    assert example.accuracy(peeker, seed=0) == 0


@pytest.mark.parametrize("name", ["missing/plot.png", "plot.txt"])
def test_a_bad_path_is_refused_before_training(example, tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        example.main(["--plot", str(tmp_path / name)])
    assert "must be a .png file in an existing folder" in capsys.readouterr().err
