"""A program that runs pip in a sandbox, from `ensurepip` if the Python there has no pip installed."""

RUN_PIP = """\
import glob, importlib.util, runpy, sys, sysconfig

if not importlib.util.find_spec("pip"):
    folder = sysconfig.get_config_var("WHEEL_PKG_DIR") or sysconfig.get_path("stdlib") + "/ensurepip/_bundled"
    wheels = sorted(glob.glob(glob.escape(folder) + "/pip-*.whl"))
    if not wheels:
        sys.exit("This Python has neither pip nor ensurepip, so it cannot install packages.")
    sys.path.append(wheels[-1])
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""
