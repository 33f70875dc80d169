"""The script that Streamlit runs for every page. Start it with `recommend dashboard`."""

import sys

from dashboards.frame import show_app
from dashboards.reading import open_app

if __name__ == "__main__":
    show_app(open_app(sys.argv[1]))
