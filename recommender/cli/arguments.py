"""Argument types that several commands share."""

import argparse

from recommender.settings import parse_duration


def length(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
