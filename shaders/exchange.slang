// Trading values between the threads of a workgroup. Every thread must make the same calls.

#pragma once

groupshared uint mailbox[THREADS];

// The value that thread `thread ^ distance` passed.
uint exchange(uint value, int thread, int distance) {
#if USES_SUBGROUPS
    if (distance < SUBGROUP_SIZE)
        return WaveShuffle(value, (thread ^ distance) & (SUBGROUP_SIZE - 1));
#endif
    mailbox[thread] = value;
    GroupMemoryBarrierWithGroupSync();
    uint other = mailbox[thread ^ distance];
    GroupMemoryBarrierWithGroupSync();
    return other;
}

float exchange(float value, int thread, int distance) { return asfloat(exchange(asuint(value), thread, distance)); }
int exchange(int value, int thread, int distance) { return int(exchange(uint(value), thread, distance)); }
bool exchange(bool value, int thread, int distance) { return exchange(value ? 1u : 0u, thread, distance) != 0; }
int64_t exchange(int64_t value, int thread, int distance) {
    return decode_int64(exchange(uint(value), thread, distance), exchange(uint(value >> 32), thread, distance));
}

// The sum over each aligned run of COUNT threads, in all of them.
float sumAcross<let COUNT : int>(float value, int thread) {
    [ForceUnroll] for (int distance = 1; distance < COUNT; distance *= 2)
        value += exchange(value, thread, distance);
    return value;
}
