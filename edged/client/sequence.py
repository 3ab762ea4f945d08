"""The connection that holds a sequence. The state lives as long as it does, so it is never opened a second time."""

from edged.client.connection import ModelConnection
from edged.client.transport import Transport
from edged.errors import SequenceLost
from edged.protocol.channel import LATE_STEP_SECONDS, sequence_lost
from edged.protocol.frames import Result

# Up to this size, the memory for inputs doubles, so that a growing mask does not need new memory at each step.
_DOUBLED_BYTES = 1 << 20


class SequenceConnection(ModelConnection):
    def __init__(self, transport: Transport, name: str) -> None:
        super().__init__(transport, name)
        self.sequence = "start"

    def run(self) -> None:
        if self.sequence == "start":
            try:
                super().run()
            except BaseException:
                self.close()
                raise
            self.sequence, self._last_request = "continue", None
            return
        # Only the runner knows whether a late step has counted, so the client waits for its word.
        if self._timeout:
            self.channel.set_timeout(self._timeout + LATE_STEP_SECONDS)
        try:
            super().run()
        except SequenceLost:
            self.close()
            raise

    def _reserve(self, size: int) -> memoryview:
        return super()._reserve(1 << size.bit_length() if size < _DOUBLED_BYTES else size)

    def _reconnect_and_run(self, error: OSError) -> Result:
        if self.sequence == "start":
            return super()._reconnect_and_run(error)
        raise sequence_lost(self.name, is_late=isinstance(error, BlockingIOError)) from None
