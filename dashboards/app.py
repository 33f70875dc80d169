"""The script that Streamlit runs for every page. Start it with `recommend dashboard`."""

import sys

from dashboards.frame import show_site
from dashboards.sites import open_site

if __name__ == "__main__":
    show_site(open_site(sys.argv[1]))
