"""The memory sum, the flags, and the host's limits."""

from dataclasses import replace
from pathlib import Path

import pytest

from llmhelper.builds.build import Build, Gpu, parse_gpus
from llmhelper.errors import LlmhelperError
from llmhelper.hardware.host import Host
from llmhelper.models.locate import Model
from llmhelper.models.shape import shape_of
from llmhelper.plan.plan import make_plan
from llmhelper.profile.arguments import value_of
from llmhelper.profile.loader import load_profile
from llmhelper.profile.target import Target
from llmhelper.units import GIB, MIB

BUILD = Build(Path("llama-server"), "b1", "", (), dict.fromkeys(["--cache-ram", "--no-kv-unified", "--fit"], ""))


def shape(architecture="llama", **keys):
    """32 layers of 8 KV heads of 128: 128 KiB a token in f16."""
    usual = {
        "block_count": 32,
        "context_length": 131072,
        "embedding_length": 4096,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
    }
    keys = usual | {key.replace("__", "."): value for key, value in keys.items()}
    return shape_of({"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()})


@pytest.fixture
def plan(offline_workspace):
    def plan(free_gib, model_shape=None, build=BUILD, cpu_limit=None, **settings):
        profile = load_profile(offline_workspace.profile("m.gguf", **settings))
        model = Model((Path("m.gguf"),), 5 * GIB, model_shape or shape())
        return make_plan(profile, Host(128 * GIB, free_gib * GIB, cpu_limit=cpu_limit), build, model, "slots", 0)

    return plan


def test_the_cache_gets_what_is_left(plan):
    planned = plan(100)
    memory = planned.memory

    assert (planned.slots, memory.weights_mib, memory.kv_mib, memory.saving_mib) == (4, 5120, 16384, 4096)
    assert memory.headroom_mib == 10240
    used = 5120 + 16384 + 4096 + memory.buffers_mib + memory.llmhelper_mib
    assert memory.cache_ram_mib == 102400 - 10240 - used
    assert memory.peak_host_mib == used + memory.cache_ram_mib
    assert value_of(planned.command, "--cache-ram") == str(memory.cache_ram_mib)
    assert value_of(planned.command, "--ctx-size") == str(4 * 32768)
    assert plan(100, kv_type="q8_0").memory.kv_mib == 16384 * 34 // 64


@pytest.mark.parametrize("free_gib", range(11, 40, 2))
def test_the_peak_stays_inside_what_is_free(plan, free_gib):
    planned = plan(free_gib)

    assert 0 <= planned.memory.cache_ram_mib < planned.memory.peak_host_mib <= free_gib * 1024 - 256
    assert planned.context == 32768
    assert bool(planned.warnings) == (planned.slots < 4)


def test_a_share_is_a_ceiling(plan):
    assert plan(100, memory="25%").memory.budget_mib == 32 * 1024
    assert plan(40, memory="64GiB").memory.budget_mib == 40 * 1024
    assert "only 40 GiB" in plan(40, memory="64GiB").warnings[0]


def test_an_explicit_cache_is_obeyed(plan):
    modest, greedy = plan(100, cache_ram="1GiB"), plan(100, cache_ram="200GiB", slots=4)

    assert (modest.memory.cache_ram_mib, modest.warnings) == (1024, ())
    assert greedy.memory.peak_host_mib - modest.memory.peak_host_mib == 199 * 1024
    assert "may run out of memory" in greedy.warnings[0]


def test_checkpoints_give_way_before_slots(plan):
    planned = plan(32, shape("gemma3", attention__sliding_window=1024))

    assert (planned.slots, value_of(planned.command, "--ctx-checkpoints")) == (4, "16")


def test_what_cannot_fit_is_refused_unless_a_gpu_may_hold_it(plan):
    with pytest.raises(LlmhelperError, match="needs about"):
        plan(6)

    on_gpu = plan(6, build=replace(BUILD, gpus=(Gpu("CUDA0", "a card", 24 * GIB, 24 * GIB),)))

    assert on_gpu.memory.cache_ram_mib == 0
    assert "does not count GPU memory" in on_gpu.warnings[-1]


def test_threads_and_devices(plan):
    assert value_of(plan(100).command, "--threads") is None
    assert value_of(plan(100, cpu_limit=2).command, "--threads") == "2"
    assert value_of(plan(100, cpu_limit=2, threads=6).command, "--threads") == "6"
    gpus = parse_gpus("Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)\n  Vulkan0: A (B) (8192 MiB, 70 MiB free)\n")
    assert gpus == (Gpu("Vulkan0", "A (B)", 8192 * MIB, 70 * MIB),)
    assert value_of(plan(100, build=replace(BUILD, target=Target("cpu"))).command, "--device") == "none"
    assert value_of(plan(100, build=replace(BUILD, gpus=gpus)).command, "--device") is None
    assert value_of(plan(100, build=replace(BUILD, gpus=gpus, lists_other_gpus=True)).command, "--device") == "Vulkan0"


@pytest.mark.parametrize("flag", ["--checkpoint-min-step", "--checkpoint-every-n-tokens"])
def test_a_setting_takes_the_flag_that_the_build_has(plan, flag):
    planned = plan(100, build=replace(BUILD, flags=BUILD.flags | {flag: ""}), checkpoint_min_step=512)

    assert (value_of(planned.command, flag), planned.warnings) == ("512", ())


def test_kinds():
    state = {"ssm__conv_kernel": 4, "ssm__inner_size": 256, "ssm__state_size": 16}

    assert shape("phi3", attention__sliding_window=2047).kind == "attention"
    assert shape("gemma2").kind == "sliding"
    assert shape("mamba", attention__head_count=0, attention__head_count_kv=0, **state).kind == "recurrent"
    hybrid = shape("jamba", attention__head_count_kv=[0, 8] * 16, **state)
    assert (hybrid.kind, hybrid.full_values, hybrid.state_bytes) == ("hybrid", 16 * 8 * 256, 16 * 256 * 19 * 4)
