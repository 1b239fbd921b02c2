"""Having the driver compile a step."""

from contextlib import closing
from typing import NamedTuple

from vulkite import hardware
from vulkite.program import PUSH_CONSTANT_BYTES, Step
from vulkite.program.float_controls import keeping_nan
from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import Resources


class Layout(NamedTuple):
    descriptors: int
    pipeline: int


def descriptor_types(step: Step) -> tuple[int, ...]:
    return tuple(vk.UNIFORM_TEXEL_BUFFER if n else vk.STORAGE_BUFFER for n in step.texel_words)


def make_layout(resources: Resources, types: tuple[int, ...]) -> Layout:
    descriptors = resources.create(
        "DescriptorSetLayout",
        bindingCount=len(types),
        pBindings=[(i, type, 1, vk.COMPUTE_SHADER) for i, type in enumerate(types)],
    )
    pipeline = resources.create(
        "PipelineLayout",
        setLayoutCount=1,
        pSetLayouts=[descriptors],
        pushConstantRangeCount=1,
        pPushConstantRanges=[(vk.COMPUTE_SHADER, 0, PUSH_CONSTANT_BYTES)],
    )
    return Layout(descriptors, pipeline)


def make_pipeline(
    resources: Resources, step: Step, layout: Layout, cache: int = 0, flags: int = 0
) -> int:
    spirv, features = step.spirv, resources.device.info.trusted_features
    if hardware.KEEPS_FP32_NAN not in step.needs.features:  # It was planned for another GPU.
        spirv, _ = keeping_nan(spirv, features)
    with closing(Resources(resources.device)) as temporary:
        module = temporary.create("ShaderModule", codeSize=len(spirv), pCode=spirv)
        fields = {"stage": vk.COMPUTE_SHADER, "module": module, "pName": b"main"}
        if step.needs.subgroup_size:
            fields["flags"] = vk.REQUIRE_FULL_SUBGROUPS
            fields["pNext"] = vk.struct(
                "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
                requiredSubgroupSize=step.needs.subgroup_size,
            )
        info = vk.struct(
            "VkComputePipelineCreateInfo",
            flags=vk.DISPATCH_BASE | flags,
            stage=vk.struct("VkPipelineShaderStageCreateInfo", **fields),
            layout=layout.pipeline,
        )
        action = f"compile the {step.op} kernel of {', '.join(step.nodes)}"
        return resources.make(
            "vkCreateComputePipelines", "vkDestroyPipeline", action, cache, 1, info
        )
