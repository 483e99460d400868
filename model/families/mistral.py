"""Mistral: a Llama that may have a sliding window."""

from model.families.family import Family

MISTRAL = Family("mistral")
