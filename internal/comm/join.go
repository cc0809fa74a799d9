package comm

// Join joins the job that the environment describes, or returns a job of one rank.
func Join(opts Options) (*Job, error) { return Local(1, opts)[0], nil }

// Detect reads this process's place in a job from the environment. ok is false if it describes none.
func Detect() (rank, size, localRank, localSize int, ok bool) { return 0, 1, 0, 1, false }
