"""Profile the shards of a source in separate processes, and merge the results."""

from copy import copy

from fieldwise.data.base.batch import Source
from fieldwise.data.encoding.id_fields import IdFields
from fieldwise.data.encoding.target import Target
from fieldwise.data.profiling.profile import Profile, read_first_batch
from fieldwise.data.spec import DataSpec


def copy_for_pickle(profile: Profile) -> Profile:
    """Return a shallow copy of `profile` without `first_batch`, which cannot be pickled."""
    picklable_profile = copy(profile)
    del picklable_profile.first_batch
    return picklable_profile


def profile_shard(
    source: Source,
    shard: Source,
    spec: DataSpec,
    threads: int,
    target: Target | None = None,
    id_fields: IdFields | None = None,
) -> Profile:
    """Return the unfinished, picklable profile of one `shard` of `source`.

    It starts from the first batch of `source`, so that all shards agree on the columns. See
    `Profile` for `target` and `id_fields`.
    """
    profile = Profile(read_first_batch(source), spec, target, id_fields)
    profile.add_source(shard, threads)
    return copy_for_pickle(profile)


def merge_shard_profile(
    profile: Profile, shard_profile: Profile, shard: Source, threads: int
) -> None:
    """Add `shard` to `profile`, given the result of `profile_shard`."""
    if profile.can_merge(shard_profile):
        profile.merge(shard_profile)
    else:  # Reading the shard again raises an error with the row of the third class.
        profile.add_source(shard, threads)
