package train

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/nn"
)

// usualSlack is how many times its even share of the tokens a rank's experts have room for.
const usualSlack = 1.25

// expertRoom spares split experts the room for all ranks' tokens, which takes N times the memory and, on a GPU, the time. They get
// some slack over an even load instead. No token is dropped: a pass that overflows gives NaN, which changes nothing, and runs again
// with its tokens in rounds. Each round has room for an even load of the whole pass, so N of them hold any routing, in no more memory.
// The zero value, for experts that are not split, only makes the calls.
type expertRoom struct {
	splits     []*shard.Split
	overflowed []*sherd.State // for each
	slack      float64        // of a single round
	rounds     int
	// After patience calls without an overflow, it tries fewer rounds. calm counts those.
	calm, patience int
}

func (r *expertRoom) add(s *sherd.Session, module any) {
	split, flag := shard.SplitOf(bridge.Param(nn.Params(module)[0])), sherd.NewState(s, sherd.Float32)
	split.Overflowed = bridge.Variable(flag)
	r.splits, r.overflowed, r.slack, r.rounds, r.patience = append(r.splits, split), append(r.overflowed, flag), usualSlack, 1, 8
}

func (r *expertRoom) set(slack float64, rounds int) {
	if rounds > 1 {
		slack = float64(rounds)
	}
	for _, split := range r.splits {
		split.Slack, split.Rounds = slack, rounds
	}
}

// after is the next number of rounds. Each compiles the step again, so they are few.
func (r *expertRoom) after(rounds int) int {
	return min(ceilDiv(3*rounds, 2), r.splits[0].Group.Comm.Size())
}

// relax notes a call that had room. Each overflow doubles the wait, so that tries which fail cost little.
func (r *expertRoom) relax() {
	r.calm++
	if r.calm < r.patience {
		return
	}
	fewer := 1
	for r.after(fewer) < r.rounds {
		fewer = r.after(fewer)
	}
	r.rounds, r.calm = fewer, 0
}

// withRoom makes some compiled calls, and makes them again for as long as any rank's experts overflow. All ranks call it. If stands
// is not nil, it tells a result that no overflow has reached, and which may so have changed the model.
func (t *Trainer) withRoom(calls func() (*sherd.Tensor, error), stands func(*sherd.Tensor) bool) (*sherd.Tensor, error) {
	const mostPatience = 1 << 10
	r, random := &t.room, bridge.Session(t.session).Random()
	if r.splits == nil {
		return calls()
	}
	defer r.set(0, 1)
	for before := random.State(); ; random.SetState(before) {
		r.set(r.slack, r.rounds)
		result, err := calls()
		if err != nil || t.session.IsFake() {
			return result, err
		}
		seen, err := r.takeOverflow(t.session)
		if err != nil {
			return result, err
		}
		all, err := gather(t.world, "the experts' room", seen)
		if err != nil || !slices.Contains(all, true) || stands != nil && stands(result) {
			r.relax()
			return result, err
		}
		if result != nil {
			result.Free()
		}
		r.rounds, r.calm, r.patience = r.after(r.rounds), 0, min(2*r.patience, mostPatience)
	}
}

// tryRounds has a fake trainer with split experts make its calls as after an overflow. More rounds than two need no more memory.
func (c calls) tryRounds(t *Trainer) error {
	if t.room.splits == nil {
		return nil
	}
	t.room.rounds = 2
	defer func() { t.room.rounds = 1 }()
	return c.try(t)
}

// takeOverflow reports whether this rank has seen one since it was last asked.
func (r *expertRoom) takeOverflow(s *sherd.Session) (seen bool, err error) {
	err = s.Scope(func() {
		for _, flag := range r.overflowed {
			if flag.Tensor().Item() != 0 {
				seen = true
				flag.Set(sherd.Zeros(s, sherd.Float32))
			}
		}
	})
	return seen, err
}

// wasTaken reports whether an update's result is that of a step, and no skip.
func wasTaken(result *sherd.Tensor) bool {
	values := result.Floats()
	return finite(float64(values[0])) != nil && finite(float64(values[1])) != nil
}
