echo weights >/out/model; echo saved
