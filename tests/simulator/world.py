"""Simulated time, and links that deliver in order, late, or not at all."""

import random
from collections import defaultdict

STEP = 0.05  # seconds; all delays are whole steps


class Link:
    """Both directions of one connection. Control and bulk data keep separate orders, as streams do."""

    def __init__(self):
        self.last_delivery = defaultdict(int)


class World:
    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.step = 0
        self.peers = {}
        self.blocked = {}  # (source, target) -> what is held up meanwhile
        self.max_delay = 1
        self.poll_each_event = False
        self.trace = trace
        self._due = defaultdict(list)

    @property
    def seconds(self):
        return self.step * STEP

    def log(self, *words):
        if self.trace is not None:
            self.trace.append(f"{self.seconds:7.2f} " + " ".join(map(str, words)))

    def delay(self, most):
        return 1 + int(self.random.random() * most)

    def later(self, steps, process, handler, *args):
        """`process` None is the world itself. What is due to a dead process is lost."""
        self._due[self.step + steps].append((process, handler, args))

    def send(self, link, source, target, lane, handler, *args, extra=0):
        if self.blocked and (held := self.blocked.get((source.id, target.id))) is not None:
            held.append((link, source, target, lane, handler, args))
            return
        key = (source.id, lane)
        at = max(self.step + extra + 1 + int(self.random.random() * self.max_delay), link.last_delivery[key])
        link.last_delivery[key] = at
        self._due[at].append((target, handler, (link, source.id, *args)))

    def block(self, source, target):
        self.blocked.setdefault((source, target), [])

    def unblock(self, source, target):
        for link, sender, receiver, lane, handler, args in self.blocked.pop((source, target), ()):
            self.send(link, sender, receiver, lane, handler, *args)

    def passable(self, a, b):
        return (a, b) not in self.blocked and (b, a) not in self.blocked

    def advance(self):
        self.step += 1
        touched = {}
        for process, handler, args in self._due.pop(self.step, ()):
            if process is None:
                handler(*args)
            elif process.frozen:
                process.backlog.append((handler, args))
            elif process.alive:
                if process not in touched:
                    touched[process] = True
                    process.machine.tick(self.seconds + process.clock_offset)
                handler(*args)
                if self.poll_each_event:
                    process.poll()
        for process in touched:
            process.poll()
