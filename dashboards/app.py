"""The script that Streamlit runs for every page. Start it with `recommend dashboard`."""

import sys

from dashboards.dashboard_app import open_app
from dashboards.frame import show_app

if __name__ == "__main__":
    show_app(open_app(sys.argv[1]))
