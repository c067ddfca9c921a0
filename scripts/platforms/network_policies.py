"""Enforce deny-all NetworkPolicies with nftables, for the test cluster, whose plug-in ignores them.

It runs in the cluster's own network namespace. Its arguments are the server, its certificate and its tokens.
Namespaces whose names start with "lax" are left alone, to stand for a cluster that enforces nothing.
"""

import json
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

server, certificate, tokens = sys.argv[1:]
opener = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=certificate)))
headers = {"Authorization": f"Bearer {Path(tokens).read_text().partition(',')[0]}"}


def get(path):
    return opener.open(Request(server + path, headers=headers))


def nft(rules):
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


def addresses_under(policy):
    labels = ",".join(map("=".join, policy["spec"]["podSelector"].get("matchLabels", {}).items()))
    pods = json.load(get(f"/api/v1/namespaces/{policy['metadata']['namespace']}/pods?labelSelector={labels}"))
    return [pod["status"]["podIP"] for pod in pods["items"] if "podIP" in pod["status"]]


nft("""table ip policies {
    set denied { type ipv4_addr; }
    chain pods { type filter hook prerouting priority 0; ip saddr @denied drop; }
}""")
denied = {}
while True:
    for line in get("/apis/networking.k8s.io/v1/networkpolicies?watch=true"):
        change = json.loads(line)
        metadata = change["object"]["metadata"]
        if change["type"] == "ERROR" or metadata["namespace"].startswith("lax"):
            continue
        denied[metadata["uid"]] = [] if change["type"] == "DELETED" else addresses_under(change["object"])
        added = "".join(
            f"add element ip policies denied {{ {ip} }}\n" for ips in denied.values() for ip in ips
        )
        nft(f"flush set ip policies denied\n{added}")
