"""Mistral Small 3.1 and later, and Ministral 3: a text model and Pixtral's vision tower."""

from pipeline.model import multimodal


class Family(multimodal.Family):
    text_types = ("mistral", "ministral3")
    towers = ("vision_tower.", "multi_modal_projector.")
