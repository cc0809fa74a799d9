package ir

// Reduction is how a collective combines the ranks' values.
type Reduction uint8

// The reductions. Mean needs floats.
const (
	RankSum Reduction = iota
	RankMean
	RankMax
	RankMin
)

func (r Reduction) String() string { return [...]string{"sum", "mean", "max", "min"}[r] }
