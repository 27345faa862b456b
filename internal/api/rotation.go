package api

import "time"

// RotateKey begins to replace the master key, or resumes that. It returns at once, and Status.Key shows the progress.
var RotateKey = Command[None, Rotation]{Name: "rotate-key", ChangesVolume: true}

// Rotation is the result of RotateKey.
type Rotation struct {
	// Began is false if an unfinished rotation goes on instead.
	Began bool `json:"began"`
}

// MasterKey describes the master key of an encrypted store.
type MasterKey struct {
	// Generation counts the master keys that the store has had.
	Generation uint32 `json:"generation"`
	// Rotated is when the last rotation ended. It is zero if there has been none, and during one.
	Rotated time.Time `json:"rotated,omitzero"`
	// Rotating is set while an older key may still open something. The fields below are otherwise zero.
	Rotating   bool  `json:"rotating"`
	DoneBytes  int64 `json:"done_bytes"`
	TotalBytes int64 `json:"total_bytes"`
	// Waiting names what the rotation waits for, and Problem says why its last attempt has failed.
	Waiting Text `json:"waiting"`
	Problem Text `json:"problem"`
}
