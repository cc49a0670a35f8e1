"""The selections of real projects' tests that are timed."""

from typing import NamedTuple


class Suite(NamedTuple):
    title: str
    #: The name of the project's source folder, inside the one that `--projects` names.
    folder: str
    args: str


SUITES = (
    Suite(
        "tensordict 0.14.0: memory maps",
        "tensordict",
        "test/memmap/test_memmap.py test/tensordict/test_methods.py -k memmap",
    ),
    Suite(
        "tensordict 0.14.0: lazy stacks, modules and tensor classes",
        "tensordict",
        "test/tensordict/test_lazy.py test/nn/test_nn.py test/tensorclass/test_tensorclass.py"
        " test/tensordict/test_generic.py test/memmap/test_td_memmap_split.py",
    ),
    Suite(
        "torchdata 0.11.0: `StatefulDataLoader` and nodes",
        "torchdata",
        "test/stateful_dataloader/test_state_dict.py test/stateful_dataloader/test_sampler.py"
        " test/nodes/test_prefetch.py test/nodes/test_batch.py -k 'not (shard1 or shard2 or shard3)'",
    ),
    Suite(
        "pytorch-ignite 0.5.5: metrics, handlers and the deterministic engine",
        "pytorch_ignite-0.5.5",
        "-pxdist -ptimeout tests/ignite/metrics/test_accuracy.py tests/ignite/metrics/test_precision.py"
        " tests/ignite/metrics/test_loss.py tests/ignite/handlers/test_checkpoint.py"
        " tests/ignite/handlers/test_tqdm_logger.py tests/ignite/handlers/test_tensorboard_logger.py"
        " tests/ignite/engine/test_deterministic.py"
        " -k 'not (cuda or mps or nccl or xla or hvd or multinode or TestDistributed or gradients_on_resume)'",
    ),
)
