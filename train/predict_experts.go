package train

import (
	"math"

	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/models"
)

// simulation takes experts to be chosen evenly. A token travels once to a rank, or to a host, that has several of its experts.
func (r Recipe) simulation() simulate.Simulation {
	s, e := simulate.Simulation{Hardware: r.hardware}, r.Source.Config.Experts()
	if r.ExpertRanks <= 1 || e.Count == 0 {
		return s
	}
	s.Grouped = 1 / usualSlack
	s.Filled = func(g simulate.Group) float64 {
		if g.Hosts == 1 && g.Ranks < r.ExpertRanks { // a rank passes tokens on, and has the usual slack for them
			return reached(e, r.ExpertRanks) / min(usualSlack*float64(e.Active), float64(r.ExpertRanks))
		}
		return reached(e, g.Ranks) / float64(min(e.Active, g.Ranks))
	}
	return s
}

// reached is the mean number of some equal runs of the experts in which a token has any of its own.
func reached(e models.Experts, runs int) float64 {
	groups, active := float64(max(e.Groups, 1)), float64(max(e.ActiveGroups, 1))
	size, own := float64(e.Count)/groups, float64(e.Count)/float64(runs)
	covered := max(math.Round(own/size), 1) // the groups that a run lies in
	missed := 0.0
	for open := 0.0; open <= min(covered, active); open++ { // those of them that the token has chosen
		chance := ways(covered, open) * ways(groups-covered, active-open) / ways(groups, active)
		for i := range e.Active {
			chance *= max(1-own*open/covered/(active*size-float64(i)), 0)
		}
		missed += chance
	}
	return float64(runs) * (1 - missed)
}

// ways is the binomial coefficient.
func ways(n, k float64) float64 {
	count := 1.0
	for i := 0.0; i < k; i++ {
		count *= max(n-i, 0) / (i + 1)
	}
	return count
}
