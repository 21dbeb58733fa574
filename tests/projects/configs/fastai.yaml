defaults: [optim, {override schedule: one_cycle}, _self_]
hydra: {searchpath: ["pkg://hydra_optim.conf"]}

optimizer: {lr: 1e-3, weight_decay: 0.01, betas: [0.9, 0.99], eps: 1e-5}
group:
  no_decay: {select: {role: [norm, bias]}}
