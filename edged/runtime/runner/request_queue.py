"""A model runs one thing at a time; the rest wait in a bounded queue, first come first served."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from edged.errors import Busy, DeadlineExceeded
from edged.runtime.runner.request import Request


class RequestQueue:
    def __init__(self) -> None:
        # While it is held, the turn cannot pass on.
        self.mutex = threading.Lock()
        self._taken = False
        self._queue: deque[Request] = deque()

    def enter(self, request: Request, depth: int) -> bool:
        """True when it is the request's turn; False if another request's batch has answered it."""
        with self.mutex:
            request.has_queued = self._taken
            if not self._taken:
                self._taken = True
                return True
            if len(self._queue) >= depth:
                raise Busy(f"the model is busy, and its queue is full (limits.queue is {depth}); try again shortly")
            self._queue.append(request)
        if not request.asleep.acquire(timeout=request.timeout):
            with self.mutex:
                if request in self._queue:
                    self._queue.remove(request)
                    raise DeadlineExceeded(f"the request waited its whole {request.timeout:g} s behind others")
            request.asleep.acquire()
        if request.withdrawn:
            request.withdrawn = False
            raise DeadlineExceeded("the client left while its request waited behind others")
        return request.batched is None

    def expire(self, request: Request) -> None:
        """Ends a request's wait. If it is running, it is interrupted like any run that is past its deadline."""
        with self.mutex:
            request.deadline = 0.0
            if request in self._queue:
                self._queue.remove(request)
                request.withdrawn = True
                request.asleep.release()

    def enter_if_free(self) -> bool:
        with self.mutex:
            free, self._taken = not self._taken, True
        return free

    def leave(self) -> None:
        with self.mutex:
            if self._queue:
                self._queue.popleft().asleep.release()
            else:
                self._taken = False

    def take(self, choose: Callable[[list[Request]], list[Request]]) -> list[Request]:
        """Removes waiting requests for a batch. The taker wakes each, or puts them back."""
        with self.mutex:
            chosen = choose(list(self._queue))
            for request in chosen:
                self._queue.remove(request)
        return chosen

    def put_back(self, requests: list[Request]) -> None:
        with self.mutex:
            self._queue.extendleft(reversed(requests))

    @contextlib.contextmanager
    def between_requests(self) -> Iterator[None]:
        """Takes a turn ahead of all waiting requests, in order to change the model's backends."""
        place = Request({}, None, 0, lambda _: None)
        with self.mutex:
            wait, self._taken = self._taken, True
            if wait:
                self._queue.appendleft(place)
        if wait:
            place.asleep.acquire()
        try:
            yield
        finally:
            self.leave()
