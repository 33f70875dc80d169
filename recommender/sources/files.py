"""`--from`: turns the settings into a reading of files."""

from collectors.files.rows import Hints
from collectors.files.source import read_files
from collectors.sources import Collection
from models.kube.kinds import load_kinds
from recommender.settings import Settings
from recommender.store.persistence import window_length


def collect_files(settings: Settings, *, whole: bool = False) -> Collection:
    """Reads files. The window ends at the last sample, and `whole` makes it hold all if no length is set."""
    by_default = not (settings.window or settings.term)
    return read_files(
        settings.files,
        Hints(settings.columns, settings.gpu_model, settings.date_order, settings.decimal),
        load_kinds(settings.kinds),
        namespaces=settings.namespaces,
        seconds=None if whole and by_default else window_length(settings),
        end=settings.end.timestamp() if settings.end else None,
        by_default=by_default,
    )
