"""Every patch that we make to JAX, Orbax, pathwaysutils or Python, and why.

To add a patch:
  1. Write its installer in this folder, with `wrap`. Leave other backends alone. If a row already
     replaces the function that you need, extend that wrapper: no function is wrapped twice.
     To change how programs are compiled, use `compiling.add_step`.
  2. Write a probe in tests/compat/probes.py, which fails for as long as the upstream limit exists.
  3. Add a row below. A test checks that `replaces` lists exactly what the installer replaces.
When a probe starts to pass on a new JAX, tests/compat/test_patches.py says which patch to delete.
"""

import dataclasses
import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from pathways_plugin.common.logs import logger
from pathways_plugin.compat import imports


@dataclasses.dataclass(frozen=True)
class Patch:
    feature: str  # What the user loses if it cannot be installed.
    replaces: Sequence[str]  # Each as its module or class, and its name there.
    limit: str
    source: str  # Where that limit is: a file of the upstream project, and a function in it.
    probe: str  # In tests/compat/probes.py.
    # A function, as FILE:NAME from this folder. It is imported only to be run, so a name that a
    # new JAX has dropped breaks only the patches that use it. Rows may share one.
    installer: str
    after_import: str = ""  # It waits until the program imports this module.

    def run(self, *arguments: Any) -> None:
        file, _, function = self.installer.partition(":")
        name = "." + file.removesuffix(".py").replace("../", ".").replace("/", ".")
        getattr(importlib.import_module(name, __package__), function)(*arguments)

    def attempt(self, *arguments: Any) -> None:
        """Like `run`, but a failure is only a warning."""
        try:
            self.run(*arguments)
        except TimeoutError:  # The program's own signal handler raised it.
            raise
        except Exception as error:
            logger.warning(
                "%s will not work with jax %s (%r); everything else will. Use a tested version.",
                *(self.feature, jax.__version__, error),
            )


_installed = set[str]()


def install(patches: Iterable[Patch], required: bool = False) -> None:
    """Runs each installer once in this process. The failure of a `required` one is raised."""
    for patch in patches:
        if patch.installer not in _installed:
            run = functools.partial(Patch.run if required else Patch.attempt, patch)
            if patch.after_import:
                imports.when_imported(patch.after_import, run)
            else:
                run()
            _installed.add(patch.installer)  # One at a time, as Ctrl-C may end this loop.


# These four run for each new client. All but the second get it as an argument.
CLOSE_WHEN_DROPPED = Patch(
    feature="clear_backends",
    replaces=[],
    limit="A proxy client logs a stack trace whenever it disconnects, even on being destroyed.",
    source="xla/python/ifrt_proxy/client/grpc_client.cc: AttemptConnection",
    probe="a_client_disconnects_in_silence",
    installer="lifetime.py:close_when_dropped",
)
QUIET_AT_THE_END = Patch(
    feature="a quiet end of a lost session",
    replaces=[],  # It raises XLA's log level.
    limit="Once its server goes, a proxy client logs a stack trace, and an error for each call.",
    source="xla/python/ifrt_proxy/client/rpc_helper.cc: DoRpc",
    probe="a_client_disconnects_in_silence",
    installer="quiet.py:from_now_on",
)
SERVERS_LIBRARIES = Patch(
    feature="cuSOLVER's eig",
    replaces=[],  # For a CUDA server, it replaces linalg.cuda_versions.
    limit="JAX picks eig's kernel by the version of cuSOLVER in the process that lowers it.",
    source="jax/_src/lax/linalg.py: _eig_gpu_lowering",
    probe="eig_needs_no_local_cusolver",
    installer="libraries.py:use_the_servers",
)
PLATFORM_NAMES = Patch(
    feature="platforms by name",
    replaces=[],
    limit='JAX finds a backend only by its registered name, so "gpu" and "cpu" miss "proxy".',
    source="jax/_src/xla_bridge.py: _get_backend_uncached",
    probe="devices_are_found_by_platform",
    installer="platforms.py:add_names",
)

FOR_EVERY_PROGRAM = [
    # Compiling. The steps that these add to the wrapper in compiling.py run in this order.
    Patch(
        feature="host callbacks",
        replaces=[
            "compiler.backend_compile_and_load",
            "xla_bridge.local_devices",
            "ExecuteReplicated._handle_token_bufs",
        ],
        limit="The proxy client refuses to compile a program with CPU or GPU host callbacks.",
        source="xla/python/ifrt_proxy/client/compiler.cc: Compiler::CompileAndLoad",
        probe="a_host_callback_runs",
        installer="callbacks.py:install",
    ),
    Patch(
        feature="custom_partitioning and inspect_array_sharding",
        replaces=["xla_client.encode_inspect_sharding_callback"],
        limit="A program names these compiler hooks by their addresses in this process.",
        source="jax/_src/debugging.py: _inspect_sharding_lowering_rule",
        probe="a_compiler_hook_runs",
        installer="callbacks.py:install",
    ),
    Patch(
        feature="JAX's settings for the compiler",
        replaces=[],
        limit="JAX mixes them into XLA's debug options with this process's own defaults and paths.",
        source="jax/_src/compiler.py: get_compile_options",
        probe="a_setting_reaches_the_compiler",
        installer="compiling.py:install_settings",
    ),
    Patch(
        feature="results that match to the last bit",
        replaces=["LoweringRuleContext.is_forward_compat"],
        limit="For a proxy, JAX lowers newer operations such as exp2 to older, less exact ones.",
        source="jax/_src/interpreters/mlir.py: LoweringRuleContext.is_forward_compat",
        probe="a_program_is_lowered_as_on_plain_jax",
        installer="compiling.py:install_exact_programs",
    ),
    Patch(
        feature="errors for compiler passes",
        replaces=["_xla.register_xla_transform", "_xla.register_xla_transform_c_api"],
        limit="A pass is registered with this process's compiler, so the server silently omits it.",
        source="jax/_src/xla_transform.py: _register",
        probe="a_compiler_pass_runs_or_is_refused",
        installer="compiling.py:install_refusal_of_passes",
    ),
    Patch(
        feature="buffer_callback",
        replaces=[],  # It registers another lowering rule.
        limit="Its function works in place on XLA's buffers, which are in the server.",
        source="jax/_src/buffer_callback.py: _buffer_callback_lowering",
        probe="a_buffer_callback_runs",
        installer="buffer_callbacks.py:install",
    ),
    # Running programs, and moving arrays.
    Patch(
        feature="a limit on running ahead",
        replaces=["ExecuteReplicated.__call__", "api._post_hook_state", "Client.live_arrays"],
        limit="The proxy client sends any number of unfinished steps, where plain JAX waits at 32.",
        source="xla/python/ifrt_proxy/client/executable.cc: LoadedExecutable::Execute",
        probe="dispatch_waits_for_the_devices",
        installer="dispatch.py:install",
    ),
    Patch(
        feature="strided and reused numpy inputs, and fast uploads",
        replaces=["xla_client.batched_device_put", "_jax.shard_args"],
        limit="The proxy client refuses a negative stride, and sends a view's gaps with its data.",
        source="xla/python/ifrt_proxy/common/array_util.cc: FromZerothElementPointer",
        probe="a_strided_input_is_accepted",
        installer="uploads.py:install",
    ),
    Patch(
        feature="broadcast numpy inputs",
        replaces=[],
        limit="The proxy client refuses a stride of zero.",
        source="xla/python/ifrt_proxy/common/array_util.cc: FromZerothElementPointer",
        probe="a_broadcast_input_is_accepted",
        installer="uploads.py:install",
    ),
    Patch(
        feature="reused numpy inputs",
        replaces=[],
        limit="The proxy client reads an input's memory after the call has returned.",
        source="xla/python/ifrt_proxy/client/array.cc: MakeHostBuffer",
        probe="an_input_may_be_refilled_at_once",
        installer="uploads.py:install",
    ),
    Patch(
        feature="fast uploads",
        replaces=[],
        limit="Each upload takes a call and a thread, and arrives before a head knows its devices.",
        source="xla/python/ifrt_proxy/client/grpc_host_buffer.cc: Store",
        probe="an_upload_takes_no_call_of_its_own",
        installer="uploads.py:install",
    ),
    Patch(
        feature="strided and reused numpy arguments of jit",
        replaces=["pxla.shard_args", "pjit._get_fastpath_data", "_jax.pjit"],
        limit="On one device, jit's C++ path uploads numpy arguments itself, with those limits.",
        source="jaxlib/pjit.cc: PrepareIfrtInputs",
        probe="jit_accepts_a_strided_argument",
        installer="numpy_inputs.py:install_for_jit",
    ),
    Patch(
        feature="fast reads",
        replaces=[
            "ArrayImpl._value",
            "ArrayImpl.delete",
            "ArrayImpl.copy_to_host_async",
            "api.copy_to_host_async",
            "_jax.batched_copy_to_host_async",
        ],
        limit="Each shard's read takes a request, and two calls to fetch and delete a host buffer.",
        source="xla/python/ifrt_proxy/client/grpc_host_buffer.cc: Lookup",
        probe="a_read_takes_no_call_of_its_own",
        installer="reads.py:install",
    ),
    Patch(
        feature="resharding on the server",
        replaces=["array.shard_sharded_device_array_slow_path"],
        limit="When two shardings' tiles differ, JAX reads the whole array and uploads it again.",
        source="jax/_src/array.py: shard_sharded_device_array_slow_path",
        probe="resharding_reads_nothing",
        installer="moves.py:install_resharding",
    ),
    Patch(
        feature="copies to and from local devices",
        replaces=["xla_client.batched_copy_array_to_devices_with_sharding"],
        limit="jaxlib copies a sharded array between two backends only if both are local.",
        source="jaxlib/py_array.cc: PyArray::BatchedCopyToDeviceWithSharding",
        probe="a_sharded_array_crosses_backends",
        installer="moves.py:install_copies_between_backends",
    ),
    # Handing memory to other libraries.
    Patch(
        feature="exporting with DLPack",
        replaces=["ArrayImpl.__dlpack__", "ArrayImpl.__dlpack_device__"],
        limit="jaxlib exports only memory in its own process.",
        source="jaxlib/dlpack.cc: BufferToDLPackManagedTensor",
        probe="dlpack_exports",
        installer="interchange.py:install_dlpack_export",
    ),
    Patch(
        feature="importing with DLPack",
        replaces=[
            "_jax.dlpack_managed_tensor_to_buffer",
            "Client.device_from_local_hardware_id",
            "Device.get_stream_for_external_ready_events",
        ],
        limit="jaxlib imports only to devices in its own process.",
        source="jaxlib/dlpack.cc: DLPackManagedTensorToBuffer",
        probe="dlpack_imports",
        installer="interchange.py:install_dlpack_import",
    ),
    Patch(
        feature="the buffer protocol",
        replaces=["ArrayImpl.__buffer__", "ArrayImpl.__array_struct__"],
        limit="jaxlib offers it only for memory in its own process.",
        source="jaxlib/py_array.cc: PyArray_bf_getbuffer",
        probe="memoryview_works",
        installer="interchange.py:install_buffer_protocol",
    ),
    Patch(
        feature="errors for buffer pointers",
        replaces=["ArrayImpl.unsafe_buffer_pointer", "ArrayImpl.__cuda_array_interface__"],
        limit="Asking for a pointer raises an obscure error, even from `hasattr`.",
        source="jaxlib/py_array.cc: GetPjrtBuffer",
        probe="hasattr_finds_no_cuda_pointer",
        installer="interchange.py:install_pointer_errors",
    ),
    # Queries.
    Patch(
        feature="memory_stats",
        replaces=["Device.memory_stats"],
        limit="jaxlib raises for any device that is not in its own process.",
        source="jaxlib/py_device.cc: PyDevice::MemoryStats",
        probe="memory_stats_works",
        installer="introspection.py:install_memory_stats",
    ),
    Patch(
        feature="is_deleted on aliases",
        replaces=["ArrayImpl.is_deleted", "ArrayImpl._check_if_deleted", "ArrayImpl.format"],
        limit="The proxy client does not learn that an array died with one that it aliased.",
        source="xla/python/ifrt_proxy/client/array.cc: Array::IsDeleted",
        probe="is_deleted_follows_an_alias",
        installer="introspection.py:install_is_deleted",
    ),
    Patch(
        feature="Lowered.cost_analysis",
        replaces=["_jax.hlo_module_cost_analysis"],
        limit="It needs a compiler in this process.",
        source="jaxlib/xla_compiler.cc: hlo_module_cost_analysis",
        probe="a_lowered_program_has_a_cost_analysis",
        installer="introspection.py:install_lowered_cost_analysis",
    ),
    Patch(
        feature="hlo_modules",
        replaces=["LoadedExecutable.hlo_modules"],
        limit="The protocol carries a compiled program's HLO only as text.",
        source="xla/python/ifrt_proxy/client/executable.cc: LoadedExecutable::GetHloModules",
        probe="hlo_modules_works",
        installer="introspection.py:install_hlo_modules",
    ),
    # Colocated Python.
    Patch(
        feature="colocated Python",
        replaces=["ifrt_programs.make_colocated_python_program", "Client.compile_ifrt_program"],
        limit="A function travels as a bare pickle, without its Python version or JAX's settings.",
        source="jax/experimental/colocated_python/func.py: _compile_to_executable",
        probe="a_colocated_function_gets_the_settings",
        installer="colocated.py:install",
    ),
    Patch(
        feature="colocated objects after random.seed",
        replaces=["obj.random"],
        limit="Objects are numbered by Python's global generator, so a seed repeats their numbers.",
        source="jax/experimental/colocated_python/obj.py: _InstanceRegistry.new_instance",
        probe="a_seed_does_not_repeat_object_numbers",
        installer="colocated.py:install_unique_numbers",
        after_import="jax.experimental.colocated_python.obj",
    ),
    Patch(
        feature="checking colocated functions' modules",
        replaces=[],  # It adds an import hook.
        limit="Python forgets which version of its file a module was imported from.",
        source="Lib/importlib/_bootstrap_external.py: SourceLoader.get_source",
        probe="a_module_remembers_its_source",
        installer="../../compat/sources.py:watch_in_the_program",
    ),
    # The backend's start and end.
    Patch(
        feature="a late pathwaysutils.initialize()",
        replaces=["xla_bridge.register_backend_factory", "backend.register_backend_factory"],
        limit='pathwaysutils registers "proxy" again, which JAX refuses once it has started.',
        source="jax/_src/xla_bridge.py: register_backend_factory",
        probe="the_backend_can_be_registered_again",
        installer="platforms.py:allow_registering_again",
    ),
    Patch(
        feature="clear_backends",
        replaces=["xla_bridge._clear_backends"],
        limit="A client and its devices form a cycle, so it stays connected until a collection.",
        source="jaxlib/py_client.cc: PyClient::tp_traverse",
        probe="clear_backends_frees_the_client",
        installer="lifetime.py:install",
    ),
    Patch(
        feature="a silent exit",
        replaces=[],  # It adds an exit handler.
        limit="At exit, a proxy client logs a stack trace, and errors if its server has gone.",
        source="xla/python/ifrt_proxy/client/grpc_client.cc: AttemptConnection",
        probe="a_client_disconnects_in_silence",
        installer="quiet.py:install_silent_exit",
    ),
    Patch(
        feature="the reason for a session's end",
        replaces=["JaxRuntimeError.__init__"],
        limit="Once its session is over, a proxy client's errors name gRPC's state and no cause.",
        source="xla/python/ifrt_proxy/client/rpc_helper.cc: WrapAsConnectionError",
        probe="an_error_says_why_the_session_ended",
        installer="session_end.py:install",
    ),
    Patch(
        feature="outliving a lost server",
        replaces=["xla_client.reorder_shards", "ArrayImpl._arrays"],
        limit="jit aborts the process if it cannot ask the server for an argument's layout.",
        source="jaxlib/pjit.cc: PjitFunction::ComputeCallSignature",
        probe="jit_outlives_the_server",
        installer="rearranging.py:install",
    ),
    Patch(
        feature="outliving a lost server, with pathwaysutils' arrays",
        replaces=[
            *("jax.split_by_mesh_axis", "jax.concatenate_by_mesh_axis"),
            "jax.transfer_to_shardings",
        ],
        limit="The same, and pathwaysutils keeps its own references to jaxlib's functions.",
        source="pathwaysutils/jax/__init__.py: split_by_mesh_axis",
        probe="jit_outlives_the_server",
        installer="rearranging.py:install_for_pathwaysutils",
        after_import="pathwaysutils.jax",
    ),
    Patch(
        feature="errors in a forked child",
        replaces=[],  # It replaces functions only in the child.
        limit="The proxy client's threads do not survive a fork, so a call there waits for ever.",
        source="xla/python/ifrt_proxy/client/grpc_client_session.cc: GrpcClientSession::ReadLoop",
        probe="a_forked_child_gets_an_answer",
        installer="forks.py:install",
    ),
    # Orbax, whoever writes the checkpoints.
    Patch(
        feature="Orbax's saves on preemption",
        replaces=["multihost.reached_preemption"],
        limit="Orbax turns them off for any Pathways proxy, though they work on ours.",
        source="orbax/checkpoint/_src/multihost/multihost.py: reached_preemption",
        probe="orbax_asks_jax_about_preemption",
        installer="orbax.py:allow_saves_on_preemption",
        after_import="orbax.checkpoint._src.multihost.multihost",
    ),
    Patch(
        feature="Orbax's safetensors",
        replaces=["SafetensorsLayout.__init__"],
        limit="Orbax refuses them on any Pathways backend, though they work on ours.",
        source="orbax/checkpoint/experimental/v1/_src/layout/safetensors_layout.py: __init__",
        probe="orbax_accepts_safetensors",
        installer="orbax.py:allow_safetensors",
        after_import="orbax.checkpoint.experimental.v1._src.layout.safetensors_layout",
    ),
    Patch(
        feature="clear_backends after a checkpoint",
        replaces=[],
        limit="Nothing empties Orbax's caches of shardings, whose devices keep a client connected.",
        source="orbax/checkpoint/_src/serialization/replica_slices.py: _sharding_num_replicas",
        probe="clear_caches_empties_orbaxs",
        installer="orbax.py:register_caches",
    ),
]

# Unless PATHWAYS_PROFILER_HOOK=0.
FOR_PROFILES = [
    Patch(
        feature="profiles of the workers",
        replaces=["profiler._profiler"],
        limit="jax.profiler traces only this process.",
        source="jax/_src/profiler.py: ProfileSession",
        probe="a_profile_has_the_workers",
        installer="profiler.py:install",
    ),
    Patch(
        feature="jax.profiler.stop_server",
        replaces=["profiler.stop_server"],
        limit="JAX only drops its reference to the server, which the program may still hold.",
        source="jax/_src/profiler.py: stop_server",
        probe="stop_server_stops_it",
        installer="profiler.py:install_stop_server",
    ),
    Patch(
        feature="pathwaysutils' profiler",
        replaces=[
            f"profiling.{do}_{what}" for do in ("start", "stop") for what in ("trace", "server")
        ],
        limit="pathwaysutils replaces jax.profiler's functions with ones that need a gs:// folder.",
        source="pathwaysutils/profiling.py: start_trace",
        probe="pathwaysutils_traces_to_a_local_folder",
        installer="profiler.py:take_over_from_pathwaysutils",
        after_import="pathwaysutils.profiling",
    ),
]

# When the workers write checkpoints. These are required, or arrays would quietly go another way.
KEEP_OUR_ORBAX_HANDLER = Patch(
    feature="our Orbax handler beside pathwaysutils",
    replaces=["_initialize._is_persistence_enabled"],
    limit="pathwaysutils.initialize() overrides Orbax's handler for arrays with Google's.",
    source="pathwaysutils/_initialize.py: initialize",
    probe="pathwaysutils_keeps_the_orbax_handler",
    installer="orbax.py:keep_our_handler",
    after_import="pathwaysutils._initialize",
)
FOR_CHECKPOINTS = [
    KEEP_OUR_ORBAX_HANDLER,
    Patch(
        feature="our handler in Orbax v1",
        replaces=[
            "pathways_handler_registry.get_pathways_array_handler",
            "registration.resolve_pathways_checkpointing_impl",
        ],
        limit="On Pathways, Orbax picks from its own handlers and ignores the registered one.",
        source="orbax/checkpoint/_src/serialization/pathways_handler_registry.py: "
        "get_pathways_array_handler",
        probe="orbax_picks_the_registered_handler",
        installer="../orbax/registries.py:install_choice_of_handler",
    ),
    Patch(
        feature="warnings when a checkpoint passes through the client",
        replaces=[
            "jax_array_handlers._serialize_arrays",
            "jax_array_handlers._deserialize_arrays",
            "safetensors_layout._plan_sharded_tensor",
        ],
        limit="Orbax's own handler moves every byte through the client, without saying so.",
        source="orbax/checkpoint/_src/serialization/jax_array_handlers.py: _serialize_arrays",
        probe="orbax_warns_of_a_save_through_the_client",
        installer="../orbax/registries.py:install_warnings",
    ),
    Patch(
        feature="checkpoints in S3",
        replaces=[
            *("gcs_utils._GCS_PATH_PREFIX", "gcs_utils.get_kvstore_for_gcs"),
            *("tensorstore_utils._use_gcs_driver", "tensorstore_utils._normalize_path"),
        ],
        limit="Orbax takes s3:// for a relative path.",
        source="orbax/checkpoint/_src/serialization/tensorstore_utils.py: _use_gcs_driver",
        probe="orbax_knows_s3",
        installer="../orbax/registries.py:install_s3",
    ),
]

# In a server or worker, before its first colocated function. These are required too.
FOR_COLOCATED_SERVERS = [
    Patch(
        feature="devices in pickles",
        replaces=[
            *("serialization._get_cpu_device_map", "serialization._reduce_mesh"),
            *("serialization._reduce_device_list", "serialization._reduce_single_device_sharding"),
        ],
        limit="A pickle names a device by its id in the pickling process, and a server's differ.",
        source="jax/experimental/colocated_python/serialization.py: _get_cpu_device_map",
        probe="a_pickle_names_a_device_by_more_than_its_id",
        installer="../../compat/colocated.py:install_device_numbers",
    ),
    Patch(
        feature="each session's own objects and results",
        replaces=["obj_backend.SINGLETON_OBJECT_STORE", "func_backend.SINGLETON_RESULT_STORE"],
        limit="JAX keeps them in one store a process, by numbers that two clients can share.",
        source="jax/experimental/colocated_python/obj_backend.py: SINGLETON_OBJECT_STORE",
        probe="colocated_objects_are_not_in_one_store",
        installer="../../compat/colocated.py:install_stores",
    ),
    Patch(
        feature="each session's own settings",
        replaces=["Flag.value", "Flag._set", "State._set", "Config.add_option"],
        limit="JAX's flags, and whatever jax.config.update sets, hold for the whole process.",
        source="jax/_src/config.py: Flag",
        probe="a_flag_can_be_set_for_one_thread",
        installer="../../compat/colocated_settings.py:install_scopes",
    ),
    Patch(
        feature="a session's settings in its functions' threads",
        replaces=["Thread.start"],
        limit="A new thread starts with the process's settings, and not with its parent's.",
        source="Lib/threading.py: Thread.start",
        probe="a_thread_inherits_its_parents_context",
        installer="../../compat/colocated_settings.py:install_inheritance",
    ),
    Patch(
        feature="finding the packages that a function uses",
        replaces=["builtins.__import__", "importlib.import_module"],
        limit="An import hook never hears of a module that is loaded already.",
        source="Lib/importlib/_bootstrap.py: _find_and_load",
        probe="an_import_hook_hears_of_loaded_modules",
        installer="../../colocated/used_packages.py:install",
    ),
]
