"""The steps of the trial, in order."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence

from trial import TrialError, pack, tools
from trial.outcomes import Status


class Phase(enum.StrEnum):
    """The steps of a phase share one budget of time."""

    PROOFS = "proofs"
    MEASUREMENTS = "measurements"


class Simulated(enum.Enum):
    """How much a step shows under the simulated driver."""

    COUNTS = enum.auto()
    REHEARSED = enum.auto()
    """The step runs as much of its code as it can. It can fail, but cannot pass."""
    LEFT_OUT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    target: str
    """The step's function, within this package."""
    seconds: int
    """The step's time limit, which is several times what it should take on an H100."""
    simulated: Simulated = Simulated.COUNTS
    phase: Phase = Phase.PROOFS
    success: Status = Status.PASSED
    needs: str | None = "samples"
    """The step that must have succeeded: the one that writes its stores, or else finds the GPU."""
    hides_nvcomp: bool = False
    tool: tools.Tool | None = None
    peer: str | None = None
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


def _framework(name: str, target: str, seconds: int, simulated: Simulated = Simulated.REHEARSED) -> Entry:
    # With the default of 8 hardware queues, a stream of ours often shares one with the stream that a proof delays.
    return Entry(name, f"proofs.{target}", seconds, simulated, environment={"CUDA_DEVICE_MAX_CONNECTIONS": "32"})


def _sanitized(name: str, simulated: Simulated) -> Entry:
    return Entry(name, "proofs.decoding:small_reads", 45, simulated, hides_nvcomp=True, tool=tools.sanitizer(name))


def _measurement(name: str, target: str, seconds: int) -> Entry:
    phase = Phase.MEASUREMENTS
    return Entry(name, f"measurements.{target}", seconds, Simulated.REHEARSED, phase, Status.MEASURED, needs="stores")


STEPS = [
    Entry("machine", "machine:record", 30, success=Status.PREPARED, needs=None),
    Entry("samples", "samples:write", 60, success=Status.PREPARED, needs="machine"),
    Entry("upload", "proofs.decoding:upload", 45, hides_nvcomp=True),
    Entry("kernels", "proofs.decoding:kernels", 45, hides_nvcomp=True),
    _sanitized("memcheck", Simulated.REHEARSED),
    _sanitized("racecheck", Simulated.LEFT_OUT),
    _sanitized("initcheck", Simulated.LEFT_OUT),
    Entry("nvcomp", "proofs.decoding:nvcomp", 45),
    Entry("corpus", "proofs.corpus:read", 45, needs="machine", hides_nvcomp=True),
    _framework("torch", "torch_handover:prove", 90),
    _framework("jax", "jax_handover:prove", 90),
    _framework("cupy", "cupy_handover:prove", 60, Simulated.LEFT_OUT),
    _framework("torch-training", "training:in_torch", 45),
    _framework("jax-training", "training:in_jax", 45),
    _framework("graph-capture", "torch_handover:capture_graphs", 40, Simulated.LEFT_OUT),
    _framework("donation", "jax_handover:donate", 40),
    Entry("full-device", "proofs.process:fill_device", 30),
    Entry("fork", "proofs.process:fork", 20),
    Entry("exit", "proofs.process:leave_reads_under_way", 20),
    dataclasses.replace(
        _measurement("stores", "races:write_stores", 100),
        success=Status.PREPARED,
        simulated=Simulated.COUNTS,
        needs="machine",
    ),
    # The quick ones come first, so that a slow peer cannot use up their time.
    _measurement("first-read", "latency:first_read", 20),
    dataclasses.replace(
        _measurement("first-read-uncached", "latency:first_read", 30),
        simulated=Simulated.LEFT_OUT,
        environment={"CUDA_CACHE_DISABLE": "1"},
    ),
    _measurement("pinning", "latency:launch_while_pinning", 20),
    _measurement("race-reads", "races:reads", 100),
    _measurement("race-decoders", "races:decoders", 60),
    _measurement("race-epochs", "races:epochs", 70),
    _measurement("torch-trainer", "trainer:in_torch", 45),
    _measurement("jax-trainer", "trainer:in_jax", 50),
    dataclasses.replace(_measurement("profile", "profile:launch_each_kernel", 45), tool=tools.PROFILER),
    # Some versions of cuFile hang or close descriptor 0, so all that opens it comes last.
    Entry("default-io", "proofs.cufile:read_by_default", 30),
    Entry("cufile", "proofs.cufile:read", 30),
    Entry("doctor", "proofs.cufile:doctor", 40),
    Entry("bench", "proofs.cufile:bench", 45, Simulated.REHEARSED),
    *(dataclasses.replace(_measurement(peer, f"races:{peer.replace('-', '_')}", 90), peer=peer) for peer in pack.PEERS),
]

GROUPS = {
    **{phase.value: [step.name for step in STEPS if step.phase == phase] for phase in Phase},
    "peers": list(pack.PEERS),
}


def choose(names: Sequence[str]) -> list[Entry]:
    """Returns the named steps or groups, or else all steps, with the steps that they need."""
    chosen = {step for name in names or GROUPS for step in GROUPS.get(name, [name])}
    if unknown := chosen - {step.name for step in STEPS}:
        raise TrialError(f"no step is called {', '.join(sorted(unknown))}; --help lists them")
    needed = {"machine", *(step.needs for step in STEPS if step.name in chosen)}
    return [step for step in STEPS if step.name in chosen | needed]
