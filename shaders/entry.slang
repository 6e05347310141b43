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
#if CUTS_LOOPS_SHORT
    // Old lavapipe silently leaves every loop once an invocation has made 65,535 trips in all. Then it leaves this
    // one too, which cannot be folded since its length looks unknown.
    uint state = 1;
    for (uint trip = 0; trip < 3 + position.z; trip++)
        state = state * state + 1;
    if (state != 26)
        reportCutLoop();
#endif
}
