// The entry point of every kernel. It numbers workgroups and threads, then calls the kernel's `run(group, thread)`.
//
// Generated: THREADS, SUBGROUP_SIZE (1 when none can be relied on), GRID_WIDTH, groupCount().

[shader("compute")]
[numthreads(THREADS, 1, 1)]
void main(uint3 position : SV_GroupID, uint localIndex : SV_GroupIndex) {
#if PRESERVE_SPECIAL_VALUES
    spirv_asm {
        OpCapability SignedZeroInfNanPreserve;
        OpExecutionMode __entryPoint SignedZeroInfNanPreserve 32
    };
#endif
    int group = int(position.y * GRID_WIDTH + position.x);
    if (group >= groupCount())
        return;
#if USES_SUBGROUPS
    // Vulkan does not promise that neighbouring local indices share a subgroup.
    run(group, int((WaveGetWaveIndex() * SUBGROUP_SIZE + WaveGetLaneIndex()) % THREADS));
#else
    run(group, int(localIndex));
#endif
}
