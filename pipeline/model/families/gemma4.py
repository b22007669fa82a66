"""Gemma 4 as it is published: a text model, a vision tower, and in the small sizes an audio tower."""

from pipeline.model import multimodal


class Family(multimodal.Family):
    text_types = ("gemma4_text",)
    towers = ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio.")
