package ir

var opNames = [NumOps]string{
	NoOp: "none", Input: "input", Slot: "slot", Const: "const", Iota: "iota",
	Neg: "neg", Abs: "abs", Exp: "exp", Log: "log", Sqrt: "sqrt", Tanh: "tanh", Sin: "sin", Cos: "cos", Erf: "erf",
	Floor: "floor", Not: "not", Add: "add", Sub: "sub", Mul: "mul", Div: "div", Max: "max", Min: "min",
	Equal: "equal", Less: "less", LessEqual: "less_equal", And: "and", Or: "or", Hash: "hash", Select: "select",
	Cast: "cast", Reshape: "reshape", Broadcast: "broadcast", Permute: "permute", Slice: "slice", Flip: "flip",
	Barrier: "barrier", Concat: "concat", Sum: "sum", ReduceMax: "reduce_max", CumSum: "cumsum", Gather: "gather",
	ScatterAdd: "scatter_add", ScatterSet: "scatter_set", MatMul: "matmul", AllGather: "all_gather",
	ReduceScatter: "reduce_scatter", AllReduce: "all_reduce", BroadcastFrom: "broadcast_from", HostCall: "host_call",
	Sigmoid: "sigmoid", GELU: "gelu", GELUGrad: "gelu_grad", SiLU: "silu", SiLUGrad: "silu_grad", Pow: "pow",
	Softmax: "softmax", SoftmaxGrad: "softmax_grad", Norm: "norm", NormGrad: "norm_grad",
	CrossEntropy: "cross_entropy", CrossEntropyGrad: "cross_entropy_grad", Rotary: "rotary", Uniform: "uniform",
	Dropout: "dropout", Attention: "attention", AttentionGrad: "attention_grad", SumSquares: "sum_squares",
	AdamW: "adamw",
}

func (o Op) String() string { return opNames[o] }
