"""Qwen3.5 and 3.6 as they are published, with a vision tower."""

from pipeline.model import multimodal


class Family(multimodal.Family):
    text_types = ("qwen3_5_text",)
    towers = ("visual.",)
    ties_by_default = False
