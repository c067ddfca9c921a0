from .conformance.suite import SandboxConformance as SandboxConformance
from .scripted import ScriptedClient as ScriptedClient
from .scripted import call as call
