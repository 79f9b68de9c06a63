"""DeepSpeed's universal_checkpoint_info as a guide: the keys and versions that no fixture has."""

import numpy as np
import pytest
from by_hand import numbered, weights_in, write_deepspeed
from helpers import bits, cli

import shardkeep as sk

NAME = "3.mlp.up.weight"
PATTERN = r"\d+.mlp.up"
WHOLE = numbered(12, 2)
THIRDS = ([0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11])


def recorded(tmp_path, shards, version=0.2, **record):
    info = {"universal_checkpoint_version": version} | record
    ranks = [{NAME: shard} for shard in shards]
    return write_deepspeed(tmp_path / "tag", ranks, universal_checkpoint_info=info)


def sub_parameters(shape):
    return {
        "parameter_with_sub_params": [{"patterns": [PATTERN], "shape": shape, "partition_dim": 0}]
    }


@pytest.mark.parametrize(
    ("rows", "record"),
    [
        ((range(7), range(7, 12)), {"tp_replicated_parameter_patterns": ["other"]}),
        ((range(12), range(12)), {"tp_replicated_parameter_patterns": [PATTERN]}),
        ((range(12), range(12)), {"tp_replicated_parameter_patterns": ["up.weight"]}),
        ((range(12), range(12)), {"parameter_to_average_patterns": [rf"^{NAME}$"]}),
        (
            ([0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]),
            {"parameter_with_2_sub_params_cat_dim_0": [PATTERN]},
        ),
        (THIRDS, sub_parameters((3, -1))),
        (THIRDS, sub_parameters(((4, 4, 4), -1)) | {"version": 0.3}),
        (([0, 1, 2, 3, 8, 10], [4, 5, 6, 7, 9, 11]), sub_parameters(((8, 2, 2), 2))),
        (
            ([0, 1, 2, 3, 4, 8, 9, 10], [5, 6, 7, 11]),
            sub_parameters(((8, 4), -1))
            | {"version": 0.4, "sub_param_shard_widths": {PATTERN: [[5, 3], [3, 1]]}},
        ),
        (
            (range(8), [8, 9, 10, 11, 0, 0, 0, 0]),
            {"vocabulary_parameter_patterns": [PATTERN], "original_vocab_size": 12},
        ),
        (
            (range(12), range(12)),
            {
                "parameter_with_row_parallelism_patterns": [PATTERN],
                "tp_replicated_parameter_patterns": [PATTERN],
            },
        ),
    ],
)
def test_each_key(tmp_path, rows, record):
    folder = recorded(tmp_path, [WHOLE[list(own)] for own in rows], **record)
    assert bits(weights_in(folder)[NAME]) == bits(WHOLE)
    (tmp_path / "printed").write_text(cli("guide", folder).split("shardkeep: ")[0])
    bare = write_deepspeed(tmp_path / "bare", [{NAME: WHOLE[list(own)]} for own in rows])
    assert bits(weights_in(bare, tmp_path / "printed")[NAME]) == bits(WHOLE)


@pytest.mark.parametrize(
    ("pattern", "dim"), [(PATTERN, 1), ("mlp.up.weight", 1), (r"mlp\.up\.\w+", 0), ("p.weight", 0)]
)
def test_patterns_are_anchored_at_the_start_unless_they_are_bare_ends(tmp_path, pattern, dim):
    shards = [numbered(2, 2), numbered(2, 2, start=4)]
    folder = recorded(tmp_path, shards, parameter_with_row_parallelism_patterns=[pattern])
    assert bits(weights_in(folder)[NAME]) == bits(np.concatenate(shards, dim))
    assert ("matches no parameter" in cli("inspect", folder)) == (dim == 0)


def test_identical_shards_are_not_joined_by_default(tmp_path):
    folder = recorded(tmp_path, [WHOLE, WHOLE], tp_replicated_parameter_patterns=["other"])
    assert "identical on the tensor-parallel" in cli("convert", folder, tmp_path / "out", status=2)
    with pytest.raises(sk.Error, match="identical on the tensor-parallel"):
        sk.load(folder, {"model": None})
    assert "replicate {n}.mlp.up.weight  # identical shards" in cli("guide", folder)
    assert bits(weights_in(folder, sk.Guide().split("*.up.*"))[NAME]) == bits(
        np.vstack([WHOLE] * 2)
    )
    assert bits(weights_in(folder, sk.Guide().replicate("*.up.*"))[NAME]) == bits(WHOLE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": 0.5}, "of a later version"),
        ({"autotp_unsupported_parameter_patterns": {PATTERN: "odd"}}, "not convertible: odd"),
        (sub_parameters(((8, 4), -1)) | {"version": 0.4}, "sub_param_shard_widths are missing"),
        (sub_parameters(((8, 2), 2)), "does not suit the rule"),
        ({"tp_replicated_parameter_patterns": ["(?<!x)3"]}, "in universal_checkpoint_info"),
        ({"tp_replicated_parameter_patterns": [PATTERN]}, "should have copies"),
    ],
)
def test_a_record_that_does_not_tell_is_refused(tmp_path, record, message):
    folder = recorded(tmp_path, np.split(WHOLE, 2), **record)
    assert message in cli("convert", folder, tmp_path / "out", status=2)
