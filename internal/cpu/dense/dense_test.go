//go:build unix

package dense

import (
	"testing"

	"github.com/sherd-ml/sherd/internal/devicetest"
)

func TestMatMul(t *testing.T)           { eachMachine(t, devicetest.MatMul) }
func TestAttention(t *testing.T)        { eachMachine(t, devicetest.Attention) }
func TestAttentionDropout(t *testing.T) { eachMachine(t, devicetest.AttentionDropout) }
