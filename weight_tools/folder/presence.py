"""Whether a file is really there: not a broken link, nor a stub of Git LFS."""

from pathlib import Path

from nvfp4_linear.errors import NVFP4Error

_LFS_SIGNATURE = b"version https://git-lfs"


def require_file(path: Path) -> None:
    if not path.is_file():  # and opening a named pipe would wait for ever
        found = "a broken link" if path.is_symlink() and not path.exists() else "not a file"
        raise NVFP4Error(
            f"{path} is {found}. Fetch it again; to copy a folder of links, such as the hub's "
            "cache, use `cp -rL`."
        )
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_SIGNATURE))
    except OSError as error:
        raise NVFP4Error(
            f"{path} cannot be read: {error.strerror}. Check its permissions and its disk."
        ) from None
    if start == _LFS_SIGNATURE:
        raise NVFP4Error(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
            "folder, or give the model's hub name."
        )
