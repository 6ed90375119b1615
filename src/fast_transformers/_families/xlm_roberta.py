"""XLM-R (Conneau et al. 2020): RoBERTa under another name."""

from . import roberta

ENCODER = roberta.ENCODER.but("xlm_roberta.XLMRobertaModel")
