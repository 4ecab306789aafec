"""Adds a schedule's offload transfers between its ops."""

from collections import defaultdict

from torch.fx import Node

from tightfit_graph import _torch
from tightfit_graph._emit.builder import Builder
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._offload.ops import FETCH, FETCHED, SEND, SENT, fake_ticket
from tightfit_graph._problem import Problem, Schedule, Transfer


class Transfers:
    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self._limit = problem.link.limit if problem.link else 0
        self._due = defaultdict[tuple[str, int], list[Transfer]](list)
        for each in schedule.transfers:
            for event in ("sent", "freed", "fetched", "needed"):
                self._due[event, getattr(each, event)].append(each)
        self._values, self._tickets = dict[Transfer, Node](), dict[Transfer, Node]()

    def send(self, side: Builder, position: int) -> None:
        for each in self._due.get(("sent", position), ()):
            value = self._values[each] = side.actual(each.storage)
            ticket = fake_ticket(_nodes.value(value))
            self._tickets[each] = side.add(SEND, (value, self._limit), ticket)
        for each in self._due.get(("freed", position), ()):
            given = self._tickets[each], self._values[each]
            self._tickets[each] = side.add(SENT, given, fake_ticket(_nodes.value(given[1])))

    def fetch(self, side: Builder, position: int) -> None:
        for each in self._due.get(("fetched", position), ()):
            value, ticket = _nodes.value(self._values[each]), side.receive(self._tickets[each])
            form = _torch.outermost_first(value), value.dtype, value.device
            like = value.new_empty_strided(value.shape, value.stride())
            self._values[each] = side.add(FETCH, (ticket, *form), like)
        for each in self._due.get(("needed", position), ()):
            side.add(FETCHED, (self._values[each], side.receive(self._tickets[each])), None)
            side.bind(each.storage, self._values[each])
