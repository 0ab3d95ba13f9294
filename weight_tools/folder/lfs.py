"""The stubs that `git clone` leaves in place of large files when Git LFS is not installed."""

from pathlib import Path

from nvfp4_linear.errors import NVFP4Error

_SIGNATURE = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_SIGNATURE)) == _SIGNATURE:
            raise NVFP4Error(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                "folder, or give the model's hub name."
            )
