"""Qwen3.5 and 3.6 with experts as they are published, with a vision tower."""

from pipeline.model.families import qwen3_5


class Family(qwen3_5.Family):
    text_types = ("qwen3_5_moe_text",)
