// What the kernels of the gated delta rule are given; see plan.DeltaRule. Given: T.

struct Strides { i64 batch, position, head; };

template <class Workspace> struct ProblemWith {
  const T *q, *k, *v;
  const float *decay, *beta;
  const flag* starts;
  const float* state;
  T* out;       // going backward, its gradient
  float* last;  // likewise
  T *dq, *dk, *dv;
  float *ddecay, *dbeta, *dstate;
  Workspace work;  // the addresses of its parts
  i64 batch, positions, heads, key_heads;
  Strides at_q, at_k, at_v, at_out;
};
