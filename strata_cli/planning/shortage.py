"""Says so when a plan can't use a GPU in full."""

from strata_cli.planning.plan import RAM, Part, Plan
from strata_cli.planning.spec import ModelSpec


def vram_shortage(spec: ModelSpec, plan: Plan) -> str:
    """Empty unless a GPU had to be left out, or some of the layers or the projector run on the CPU."""
    unused = [gpu for gpu in plan.gpus if gpu not in plan.layer_places]
    on_cpu = plan.layer_places.count(RAM) if plan.gpus else 0
    advice = "Close other programs that use VRAM, or lower --vram-reserve-mib or --max-context."
    if on_cpu and not plan.gpu_layers:
        return f"{', '.join(unused)} has too little free VRAM, so the model runs on the CPU alone. {advice}"
    if on_cpu:
        return f"For want of VRAM, {on_cpu} of {len(spec.shape.layers)} layers run on the CPU. {advice}"
    if unused and not spec.options.tensor_split:
        return f"{', '.join(unused)} has too little free VRAM for a layer, and is not used. {advice}"
    if plan.gpus and plan.size(Part.PROJECTOR, RAM):
        return f"To leave VRAM to the model, the projector runs on the CPU, so pictures take longer. {advice}"
    return ""
