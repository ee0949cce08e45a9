"""Stands in for SGLang's compiled kernels, which PyPI has only for CUDA. Any name can be imported, and none can run."""

import importlib.abc
import importlib.machinery
import sys

__path__ = []


class _Kernel:
    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *_, **__):
        raise NotImplementedError("sgl_kernel is a stand-in")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Kernel()


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
