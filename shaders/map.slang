// Maps and scatters: each thread computes one run of neighbouring elements.
//
// Generated: compute(chunk), which does nothing past the end.

void run(int group, int thread) { compute(group * THREADS + thread); }
