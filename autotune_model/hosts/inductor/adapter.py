"""Inductor's autotuner, generating, compiling and timing only the templates that may win.

A GEMM's configs are cut to a shortlist before their code is generated. Its first round starts to
compile at once, beside the graph's other ops. When timings are asked for, the search runs, and
the host's own ``do_autotuning`` then sees only the choices that were tried, with their timings.
So its logs, caches and epilogue fusion work as ever. Choices that are no Triton template, such as
cuBLAS, are always timed.
"""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autotune_model.hosts.patching import misfit_methods, shadowed
from autotune_model.hosts.session import Session
from autotune_model.tactics import settings

if TYPE_CHECKING:
    from autotune_model.hosts.inductor.selection import Selections

_OPERANDS = ("input_nodes", "layout", "input_gen_fns")
_SELECTOR_METHODS = {
    "make_precompile_fn": ("choices", "name", "inputs_key"),
    "do_autotuning": ("name", *_OPERANDS, "inputs_key", "choices", "precompile_fn"),
    "benchmark": ("choices", *_OPERANDS, "hint_override"),
    "lookup": ("choices", "op", "inputs", "benchmark", "hint_override"),
}
_CHOICES_METHODS = {
    "_finalize_template_configs": ("template_choices", "kernel_inputs", "templates", "op_name")
}


def _classes() -> tuple[Any, Any, Any]:
    return (
        importlib.import_module("torch._inductor.select_algorithm").AlgorithmSelectorCache,
        importlib.import_module("torch._inductor.choices").InductorChoices,
        importlib.import_module("torch._inductor.output_code").CompiledFxGraph,
    )


def misfits(module: ModuleType) -> list[str]:
    selector, choices, graph = _classes()
    found = misfit_methods(selector, _SELECTOR_METHODS) + misfit_methods(choices, _CHOICES_METHODS)
    return found + misfit_methods(graph, {"post_compile": ()})


@contextmanager
def hooks(module: ModuleType, session: Session) -> Iterator[None]:
    selector_class, choices_class, graph_class = _classes()
    host_precompile, host_tune = selector_class.make_precompile_fn, selector_class.do_autotuning
    host_finalize = choices_class._finalize_template_configs
    host_post_compile = graph_class.post_compile
    made: list[Selections] = []

    def selections() -> "Selections":
        from autotune_model.hosts.inductor.selection import Selections

        if not made:
            made.append(Selections(session))
        return made[0]

    def is_on(op: str) -> bool:
        if not settings.host_switch() or session.has_failed(op):
            return False
        if is_pipelined := getattr(module.config, "pipeline_max_autotune_gemm", False):
            session.leave_alone(op, "pipeline_max_autotune_gemm is set")
        return not is_pipelined

    def finalize(
        self: Any, template_choices: Any, inputs: Any, templates: Any, op: str, *a: Any, **kw: Any
    ) -> Any:
        configs = host_finalize(self, template_choices, inputs, templates, op, *a, **kw)
        # A shortlist might hold no config that works, or none for one of several size hints.
        has_fallback = "ATEN" in module.config.max_autotune_gemm_backends.upper()
        if len(configs) > 1 and is_on(op) and has_fallback and not module.config.multi_kernel_hints:
            with session.guard(op):
                return selections().shortlist(op, configs)
        return configs

    def make_precompile_fn(
        self: Any, choices: Any, name: str, inputs_key: str, *args: Any, **kwargs: Any
    ) -> Any:
        def precompile(some: Any) -> Any:
            return host_precompile(self, some, name, inputs_key, *args, **kwargs)

        if is_on(name):
            with session.guard(name):
                return selections().start(self, name, inputs_key, choices, precompile)
        return precompile(choices)

    def do_autotuning(
        self: Any,
        name: str,
        input_nodes: Any,
        layout: Any,
        input_gen_fns: Any,
        inputs_key: str,
        choices: Any,
        precompile_fn: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        operands = input_nodes, layout, input_gen_fns
        is_plain = not (args or kwargs.get("is_collective") or kwargs.get("best_config_future"))
        if kwargs.get("is_collective"):
            session.leave_alone(name, "it is a collective")
        with ExitStack() as stack:
            if is_plain and is_on(name) and hasattr(precompile_fn, "narrowed"):
                with session.guard(name):
                    choices, precompile_fn = stack.enter_context(
                        precompile_fn.narrowed(choices, operands, kwargs.get("hint_override"))
                    )
            return host_tune(
                self, name, *operands, inputs_key, choices, precompile_fn, *args, **kwargs
            )

    def post_compile(*args: Any, **kwargs: Any) -> Any:
        """A graph from the host's cache reaches no other hook, and we must say that we are on."""
        if settings.host_switch() and module.config.max_autotune:
            with session.guard():
                session.finish()
        return host_post_compile(*args, **kwargs)

    with (
        shadowed(graph_class, post_compile=post_compile),
        shadowed(
            selector_class, make_precompile_fn=make_precompile_fn, do_autotuning=do_autotuning
        ),
        shadowed(choices_class, _finalize_template_configs=finalize),
    ):
        yield
