"""RoBERTa (Liu et al. 2019): BERT, with positions that count the tokens other than padding."""

from . import bert

ENCODER = bert.ENCODER.but("roberta.RobertaModel", fields={"padding_id": "pad_token_id"})
