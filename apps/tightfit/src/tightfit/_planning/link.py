"""The link to the host that a plan may use."""

from tightfit._spec.model import RematSpec
from tightfit_graph import Card, Link, link_to_host
from tightfit_step import Devices, host_room


def link_for(spec: RematSpec, devices: Devices, absent: Card | None) -> Link | None:
    if spec.offload == "never" or spec.limit is None:
        return None
    device, limit = min(devices.each, key=str), spec.host_budget
    if limit is None:
        limit = host_room(absent is not None or device.type != "cpu")
    return Link(absent.link, limit) if absent else link_to_host(device, limit)
