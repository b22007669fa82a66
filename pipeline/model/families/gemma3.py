"""Gemma 3 with its vision tower, as in the sizes from 4B up."""

from pipeline.model import multimodal


class Family(multimodal.Family):
    text_types = ("gemma3_text",)
    towers = ("vision_tower.", "multi_modal_projector.")
