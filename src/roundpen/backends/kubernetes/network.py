"""Cutting a pod off from the network, and seeing from inside that this has happened.

A cluster may accept a NetworkPolicy and ignore it. So a target has to answer before ours is made, and not afterwards.
Policies only add to one another, so there must also be none that allows the pod anything.
"""

import re
from typing import NamedTuple

import anyio

from roundpen.backends.kubernetes.handover import Connector
from roundpen.backends.kubernetes.manifests import MANAGER, Object, deny_all
from roundpen.backends.kubernetes.status import is_running, node_address
from roundpen.core.errors import SandboxStartError

KUBELET_PORT, DNS_PORT = 10250, 53
#: Seconds for a target to answer at first, for a policy to take hold, and that count as no answer at the least.
ANSWER_WAIT, POLICY_WAIT, SILENCE = 4.0, 8.0, 0.25
REMEDY = "Use a network plug-in that enforces NetworkPolicy, or set network='open'."


class Target(NamedTuple):
    name: str
    address: str
    port: int
    protocol: str = "tcp"


async def cut_off(connector: Connector, facts: Object) -> None:
    """`facts` is the connector's description of the pod."""
    if facts["interfaces"] == ["lo"]:
        return
    pod = connector.pod
    others = await pod.api.request("GET", "networkpolicies", labelSelector=f"{MANAGER}!=roundpen")
    for policy in others["items"]:
        if allows_egress(policy, pod.latest["metadata"]["labels"]):
            raise SandboxStartError(
                f"Cannot take the pod's network away, since the NetworkPolicy {policy['metadata']['name']} allows "
                "it some. Use another namespace, or set network='open' and rely on that policy."
            )
    await pod.wait_until(is_running)  # by when a plug-in knows the pod's address
    targets = targets_of(facts, node_address(pod.latest))

    async def first_to_answer(seconds: float) -> Target | None:
        index = await connector.call("probe", [target[1:] for target in targets], seconds)
        return None if index is None else targets[index]

    started = anyio.current_time()
    if not await first_to_answer(ANSWER_WAIT):
        raise SandboxStartError(
            "Cannot verify that the pod has no network: it reaches nothing in the cluster even before its "
            "NetworkPolicy is made, and may still reach something else. Use a namespace in which no other egress "
            "policy covers Roundpen's pods, or set network='open' and rely on that policy."
        )
    silence = min(max(SILENCE, 3 * (anyio.current_time() - started)), ANSWER_WAIT)
    await pod.api.request("POST", "networkpolicies", deny_all(pod.latest))
    deadline = anyio.current_time() + POLICY_WAIT
    while reached := await first_to_answer(silence):
        if anyio.current_time() > deadline:
            raise SandboxStartError(
                f"This cluster cannot take a pod's network away: under a NetworkPolicy that denies everything, "
                f"the pod still reaches {reached.name} at {reached.address}, port {reached.port}. {REMEDY}"
            )
        await anyio.sleep(0.05)


def allows_egress(policy: Object, labels: dict[str, str]) -> bool:
    spec = policy["spec"]
    selector = spec.get("podSelector", {})

    def holds(rule: Object) -> bool:
        is_met = labels.get(rule["key"]) in rule["values"] if rule.get("values") else rule["key"] in labels
        return is_met == (rule["operator"] in ("In", "Exists"))

    return (
        bool(spec.get("egress"))
        and selector.get("matchLabels", {}).items() <= labels.items()
        and all(map(holds, selector.get("matchExpressions", ())))
    )


def targets_of(facts: Object, node: str) -> list[Target]:
    """Only the cluster's own addresses. Without a DNS service a pod gets the node's resolver, which is not one."""
    targets = [Target("its node", node, KUBELET_PORT)]
    host, port = facts["service"]
    if host and port.isdigit():
        targets.append(Target("the API server", host, int(port)))
    servers = re.findall(r"^nameserver\s+(\S+)", facts["resolver"], re.MULTILINE)
    if servers and re.search(r"^search\s+\S+\.svc\.", facts["resolver"], re.MULTILINE):
        targets += [
            Target("the cluster's DNS", servers[0], DNS_PORT, protocol) for protocol in ("tcp", "udp")
        ]
    return targets
