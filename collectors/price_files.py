"""Opens a user's price file."""

from pathlib import Path

from pydantic import ValidationError

from collectors.text_files import read_toml
from models.costs.prices import PriceList, built_in_prices
from models.errors import RightsizerError
from models.values import first_problem


def load_prices(path: Path | None) -> PriceList:
    """Loads prices. A file replaces the built-in ones whole, so that two currencies or dates never mix."""
    if path is None:
        return built_in_prices()
    try:
        return PriceList.model_validate({"source": path.name[:200], **read_toml(path)})
    except ValidationError as error:
        raise RightsizerError(
            f"{path} is not a valid price file: {first_problem(error)}.",
            "Correct it; docs/reading-the-report.md has an example of each kind of billing.",
        ) from error
