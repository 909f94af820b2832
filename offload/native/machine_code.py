"""From LLVM IR to machine code, and from that to an address in this process."""

import functools
from typing import Any, NamedTuple, Self

import numba
from llvmlite import binding

from .numba_internals import get_host_cpu_features


class ObjectCode(NamedTuple):
    needs: list[str]  # the symbols that it uses and does not define
    image: bytes  # an ELF object file

    def to_bytes(self) -> bytes:
        return " ".join(self.needs).encode() + b"\n" + self.image

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        needs, _, image = stored.partition(b"\n")
        return cls(needs.decode().split(), image)


class Processor(NamedTuple):
    triple: str
    name: str
    features: str


@functools.cache
def processor() -> Processor:
    """This one, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe another."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return Processor(
        binding.get_process_triple(),
        binding.get_host_cpu_name() if name is None else name,
        get_host_cpu_features() if features is None else features,
    )


def _new_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = processor()
    # These are the relocations that LLVM's loader can resolve, and so those that numba asks for.
    relocations = {"x86_64": "static", "powerpc64le": "pic"}.get(triple.partition("-")[0], "default")
    return binding.Target.from_triple(triple).create_target_machine(
        name, features, opt=3, reloc=relocations, codemodel="jitdefault", jit=True
    )


target_machine = functools.cache(_new_target_machine)


def _pass_builder() -> Any:
    """Each run needs its own, since a run leaves callbacks in it that then dangle."""
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    return binding.create_pass_builder(target_machine(), options)


def simplify(source: Any) -> Any:
    """Parse the module of one function, and simplify it before anything is inlined.

    That takes a tenth of the time to compile; but with only a few cheap passes here, some of the host's
    loops ran 1.7 times as long.
    """
    source.triple, source.data_layout = processor().triple, str(target_machine().target_data)
    module, builder = binding.parse_assembly(str(source)), _pass_builder()
    module.verify()
    builder.getFunctionPassManager().run(module.get_function(source.name), builder)
    return module


def generate(module: Any, symbol: str) -> ObjectCode:
    """Optimise a module, of which only `symbol` will be seen from outside."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    builder = _pass_builder()
    builder.getModulePassManager().run(module, builder)
    needs = [value.name for value in module.global_variables if value.is_declaration]
    return ObjectCode(needs, target_machine().emit_object(module))


@functools.cache
def _loader() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_target_machine())


def load(code: ObjectCode, symbol: str) -> int:
    """The address of its function, which from now on other code can call by that symbol."""
    loader = _loader()
    loader.add_object_file(binding.ObjectFileRef.from_data(code.image))
    loader.finalize_object()
    address: int = loader.get_function_address(symbol)
    binding.add_symbol(symbol, address)
    return address
