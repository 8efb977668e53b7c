"""MovieLens 100K (Harper and Konstan, 2015), from GroupLens. It is for research use only."""

import io
import urllib.request
import zipfile
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path

import polars as pl

from fieldwise.errors import DataError
from fieldwise.system import PathLike, atomic_write

Schema = Mapping[str, type[pl.DataType]]

ARCHIVE_URL = "https://files.grouplens.org/datasets/movielens/ml-100k.zip"
DOWNLOAD_TIMEOUT_SECONDS = 60  # For each socket operation, so a stalled download fails.
MAX_NEGATIVE_RATING = 3  # Of 5 stars. A higher rating has the label 1.
YEAR_DIGITS = 4  # A release date ends with its year, as in 05-Mar-1994.

USERS_FILE = "u.user"
ITEMS_FILE = "u.item"
RATINGS_FILE = "u.data"
FILE_NAMES = USERS_FILE, ITEMS_FILE, RATINGS_FILE

GENRES = (  # noqa: SIM905
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
).split()
RATINGS_SCHEMA: Schema = dict.fromkeys(("user_id", "item_id", "rating", "timestamp"), pl.Int64)
USERS_SCHEMA: Schema = {
    "user_id": pl.Int64,
    "age": pl.Int64,
    "gender": pl.String,
    "occupation": pl.String,
    "zip": pl.String,
}
ITEMS_SCHEMA: Schema = {
    "item_id": pl.Int64,
    **dict.fromkeys(("title", "release_date", "video_release_date", "url", *GENRES), pl.String),
}


def _download_files(url: str, directory: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            archive = zipfile.ZipFile(io.BytesIO(response.read()))
        contents = {name: archive.read(f"ml-100k/{name}") for name in FILE_NAMES}
        directory.mkdir(parents=True, exist_ok=True)
    except (OSError, KeyError, ValueError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot download {url} ({error}). Extract the archive, and pass its directory."
        ) from None
    for name, content in contents.items():
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _download_to_cache(url: str) -> Path:
    """Return the cache directory, after downloading the files if any is missing from it."""
    directory = Path.home() / ".cache" / "fieldwise" / "ml-100k"
    if not all((directory / name).exists() for name in FILE_NAMES):
        _download_files(url, directory)
    return directory


def _read_table(path: Path, separator: str, schema: Schema) -> pl.DataFrame:
    try:
        utf8_text = path.read_text("latin-1").encode()
        return pl.read_csv(
            utf8_text, separator=separator, has_header=False, quote_char=None, schema=schema
        )
    except (OSError, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(
            f"Cannot read {path} ({cause}). Pass the directory of MovieLens 100K."
        ) from None


def _read_ratings(path: Path) -> pl.DataFrame:
    ratings = _read_table(path, "\t", RATINGS_SCHEMA)
    if ratings.is_empty():
        raise DataError(f"{path} has no rows. Extract the archive again.")
    if any(ratings.null_count().row(0)):
        raise DataError(
            f"{path} has a row with missing cells, so it is truncated or corrupt. "
            "Extract the archive again."
        )
    return ratings.with_columns(label=(pl.col("rating") > MAX_NEGATIVE_RATING).cast(pl.Int8))


def _read_items(path: Path) -> pl.DataFrame:
    genres = pl.concat_list(pl.when(pl.col(genre) == "1").then(pl.lit(genre)) for genre in GENRES)
    return _read_table(path, "|", ITEMS_SCHEMA).select(
        "item_id",
        "title",
        release_year=pl.col("release_date").str.slice(-YEAR_DIGITS).cast(pl.Int64, strict=False),
        genres=genres.list.drop_nulls(),
    )


def load_movielens(
    folder: PathLike | None = None, side: bool = False, url: str = ARCHIVE_URL
) -> pl.DataFrame:
    r"""Return MovieLens 100K: `user_id`, `item_id`, `rating`, `timestamp` and `label` (rating > 3).

    Parameters
    ----------
    folder : str or path, optional
        The directory of the extracted archive. By default, the files are downloaded once, into
        ~/.cache/fieldwise.
    side : bool, default False
        Whether to add the user's age, gender, occupation and zip code, and the movie's title,
        release year and genres.
    url : str
        Where the archive is downloaded from. By default, GroupLens.

    Examples
    --------
    A directory with one rating stands in for the archive here.

    >>> from pathlib import Path
    >>> from fieldwise.datasets import load_movielens
    >>> _ = Path("u.data").write_text("196\t242\t4\t881250949\n")
    >>> load_movielens(".").row(0)
    (196, 242, 4, 881250949, 1)
    """
    directory = _download_to_cache(url) if folder is None else Path(folder)
    ratings = _read_ratings(directory / RATINGS_FILE)
    if not side:
        return ratings
    users = _read_table(directory / USERS_FILE, "|", USERS_SCHEMA)
    items = _read_items(directory / ITEMS_FILE)
    ratings = ratings.join(users, on="user_id", how="left", maintain_order="left")
    return ratings.join(items, on="item_id", how="left", maintain_order="left")
