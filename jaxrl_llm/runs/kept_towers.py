"""A run folder's own copy of a multimodal model's towers, so that its exports do not depend on the starting model."""

from jaxrl_llm.models.files import MODEL_FILES, ModelFiles, TowerAddress
from jaxrl_llm.models.towers import open_towers
from jaxrl_llm.models.vision.vision_files import VisionFiles
from jaxrl_llm.runs.folder import TOWERS
from jaxrl_llm.runtime import hosts
from jaxrl_llm.storage import Location, publish


def kept_towers(run: Location) -> TowerAddress | None:
    """Return the address of the run folder's towers, or None if it has none."""
    folder = run / TOWERS
    return TowerAddress(str(folder)) if (folder / "config.json").exists() else None


def keep_towers(run: Location, files: ModelFiles, vision: VisionFiles | None, is_new: bool) -> TowerAddress | None:
    """Copy the model's towers into the run folder, and return where exports should read them. Every host calls it.

    A run that resumes keeps the copy that it has. A new run replaces any copy that a failed start left behind.
    """

    def copy() -> None:
        has_copy = kept_towers(run) is not None
        if has_copy and not is_new:
            return
        consequence = (
            f"Training goes on, but exports of {run} will hold only the language model. To export it whole, put the "
            "original back and launch the run again."
        )
        with open_towers(files, consequence, vision) as towers:
            if towers or has_copy:
                publish(run / TOWERS, towers.copy_writers() if towers else [], MODEL_FILES)

    hosts.lead(copy)
    return files.towers and (hosts.agreed(lambda: kept_towers(run)) or files.towers)
