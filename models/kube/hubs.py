"""JupyterHub's single-user servers, which are bare pods that only their hub can stop and start again."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict


class JupyterHub(BaseModel):
    """One table of `[[jupyterhubs]]` in the settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    namespace: str
    url: str
    token_file: Path
