"""Finished stages and checkpoints in the store."""

from dataclasses import asdict, dataclass
from typing import Any

from arena.hashing import checksum
from arena.store.volume import Volume

_CHECKSUM_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class StageResult:
    """What a finished stage left. It is written last, so a stage that has one is complete."""

    label: str
    values: dict[str, Any]
    curves: dict[str, list[float]]
    seconds: float
    machine: dict[str, Any]
    tensors: str
    """The checksum of the stage's tensor file."""


class StageCache:
    def __init__(self, volume: Volume) -> None:
        self.volume = volume

    @staticmethod
    def names(key: str, stage_result: StageResult) -> tuple[str, str]:
        # The tensors are named by content, so two attempts at one stage cannot mix their files.
        return f"stages/{key}.json", f"stages/{key}.{stage_result.tensors[:16]}.safetensors"

    def stage_result(self, key: str) -> StageResult | None:
        value = self.volume.read_json(f"stages/{key}.json")
        return None if value is None else StageResult(**value)

    def tensors(self, key: str, stage_result: StageResult) -> bytes | None:
        content = self.volume.read(self.names(key, stage_result)[1])
        return (
            content if content is not None and checksum(content) == stage_result.tensors else None
        )

    def is_intact(self, key: str) -> bool:
        stage_result = self.stage_result(key)
        return stage_result is not None and self.tensors(key, stage_result) is not None

    def publish(self, key: str, stage_result: StageResult, tensors: bytes) -> None:
        result_name, tensor_name = self.names(key, stage_result)
        self.volume.write(tensor_name, tensors)
        self.volume.write_json(result_name, asdict(stage_result))
        self.drop_checkpoint(key)

    def note_divergence(self, key: str, message: str) -> None:
        self.volume.write_json(f"stages/{key}.diverged.json", message)

    def divergence(self, key: str) -> str | None:
        message: str | None = self.volume.read_json(f"stages/{key}.diverged.json")
        return message

    def save_checkpoint(self, key: str, content: bytes) -> None:
        self.volume.write(f"checkpoints/{key}.bin", content + checksum(content).encode())

    def load_checkpoint(self, key: str) -> bytes | None:
        sealed = self.volume.read(f"checkpoints/{key}.bin") or b""
        content, seal = sealed[:-_CHECKSUM_LENGTH], sealed[-_CHECKSUM_LENGTH:]
        return content if checksum(content).encode() == seal else None

    def drop_checkpoint(self, key: str) -> None:
        self.volume.remove(f"checkpoints/{key}.bin")
